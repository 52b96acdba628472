//! These tests cover what a file may say on Docker.

use super::{check, only_error};
use crate::config::*;

fn file(keys: &str) -> String {
    format!(
        "name = \"shop\"\nserver.platform = \"docker\"\n[services.api]\nserverless = {{}}\n{keys}"
    )
}

fn service(keys: &str) -> Service {
    check(&file(keys)).unwrap().services.remove(0)
}

#[test]
fn volumes_are_named_or_start_at_the_files_directory() {
    let bound = service("image = \"api\"\nvolumes = [\"./site:/srv\", \"seed:/seed:ro\"]");
    let expected = [
        Volume {
            source: VolumeSource::Bind("/etc/rouse/site".into()),
            target: "/srv".into(),
            is_read_only: false,
        },
        Volume {
            source: VolumeSource::Named("seed".into()),
            target: "/seed".into(),
            is_read_only: true,
        },
    ];
    assert_eq!(bound.release.run_options.volumes, expected);
}

#[test]
fn whatever_can_be_written_keeps_two_releases_apart_unless_the_file_says_otherwise() {
    let cases = [
        ("", UpdateStrategy::Rolling),
        ("volumes = ['./site:/srv:ro', 'seed:/seed:ro']", UpdateStrategy::Rolling),
        ("volumes = ['data:/data']", UpdateStrategy::Recreate),
        ("volumes = ['./data:/data']", UpdateStrategy::Recreate),
        ("volumes = ['./data:/data']\nupdate_strategy = 'rolling'", UpdateStrategy::Rolling),
    ];
    for (keys, expected) in cases {
        assert_eq!(service(&format!("image = 'api'\n{keys}")).update_strategy, expected, "{keys}");
    }
}

#[test]
fn a_size_a_volume_and_a_capability_each_make_a_new_release() {
    let keys = ["", "size = \"large\"", "volumes = [\"a:/a\"]", "capabilities = [\"cap_chown\"]"];
    let releases = keys.map(|keys| service(&format!("image = \"api\"\n{keys}")).release);
    assert_eq!(HashSet::<_>::from_iter(releases.iter().map(Release::id)).len(), keys.len());
    assert_eq!(releases[3].run_options.capabilities, ["CHOWN"]);
}

#[test]
fn each_mistake_names_its_cause() {
    let cases = [
        ("image = \"api\"\nvolumes = [\"/data\"]", "NAME:/path"),
        ("image = \"api\"\nvolumes = [\"data:data\"]", "NAME:/path"),
        ("image = \"api\"\nvolumes = [\"a:/a\", \"b:/a\"]", "the same path"),
        (
            "image = \"api\"\nvolumes = [\"a:/a\"]\nfiles.f = { mount_path = \"/a/f\", content = \"x\" }",
            "would be written into it",
        ),
        ("image = \"api\"\ncapabilities = [\"net admin\"]", "capabilities(7)"),
        ("container = \"db\"\nimage = \"api\"", "cannot be combined with `container`"),
        ("container = \"../db\"", "not a valid value"),
        ("workload = \"shop/deployment/api\"", "only Kubernetes has workloads"),
        (
            "image = \"api\"\n[docker]\nhost = \"/var/run/docker.sock\"",
            "unix:///var/run/docker.sock",
        ),
    ];
    for (keys, expected) in cases {
        let problem = only_error(&file(keys)).to_string();
        assert!(problem.contains(expected), "{keys}: {problem}");
    }
}

#[test]
fn what_only_docker_can_do_is_refused_elsewhere() {
    for keys in ["container = \"db\"", "command = [\"api\"]\nvolumes = [\"data:/data\"]"] {
        let problem = only_error(&file(keys).replace("\"docker\"", "\"local\""));
        assert!(problem.fix.contains("platform = \"docker\""), "{problem}");
    }
}
