//! These are the images that the loopback node can pull, and those that it has.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use k8s_openapi::api::core::v1::Container;

#[derive(Default)]
pub struct Registry {
    pub images: HashMap<String, Image>,
    /// This gives the digest of each reference that has been pulled.
    on_node: HashMap<String, String>,
}

/// An image that no test has described is there for any container that has a `command`.
#[derive(Clone, Default)]
pub struct Image {
    pub entry_point: Option<PathBuf>,
    /// Raising this moves the tag to other content.
    pub revision: u32,
    /// So many of the next pulls fail as when the registry cannot be reached.
    pub failing_pulls: u32,
    /// No pull ends while this is set.
    pub is_slow: bool,
}

/// Returns an image's name with its tag, and without any digest.
pub fn tag_of(container: &Container) -> &str {
    container.image.as_deref().unwrap_or_default().split('@').next().unwrap_or_default()
}

impl Registry {
    pub fn image(&self, container: &Container) -> Image {
        self.images.get(tag_of(container)).cloned().unwrap_or_default()
    }

    /// Returns the digest of the container's image if no pull is needed. The API server has filled in the policy.
    pub fn present(&self, container: &Container) -> Option<String> {
        let may_use = container.image_pull_policy.as_deref() != Some("Always");
        self.on_node.get(container.image.as_ref()?).filter(|_| may_use).cloned()
    }

    /// Returns the digest. The error is worded as containerd words it.
    pub fn pull(&mut self, container: &Container) -> Result<String, String> {
        let tag = tag_of(container);
        let reference = container.image.clone().unwrap_or_default();
        let failed = |cause| {
            Err(format!(
                "failed to pull and unpack image {reference:?}: failed to resolve reference: {cause}"
            ))
        };
        let image = self.images.entry(tag.into()).or_default();
        if image.failing_pulls > 0 {
            image.failing_pulls -= 1;
            return failed("dial tcp: i/o timeout");
        }
        if image.entry_point.is_none() && container.command.is_none() {
            return failed("not found");
        }
        let mut hasher = DefaultHasher::new();
        (tag, image.revision).hash(&mut hasher);
        let of_tag = format!("sha256:{:064x}", hasher.finish());
        let digest = reference.split_once('@').map_or(of_tag, |(_, digest)| digest.into());
        for pulled in [reference, format!("{tag}@{digest}")] {
            self.on_node.insert(pulled, digest.clone());
        }
        Ok(digest)
    }
}
