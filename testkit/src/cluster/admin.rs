//! This is an administrator's calls to the API server. Tests make these often, and each run of
//! `kubectl` would cost a tenth of a second of CPU time.

use std::sync::mpsc::channel;

use kube::Resource;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
};
use kube::core::Request;
use kube::discovery::{Discovery, Scope};
use serde_json::Value;

use super::Cluster;

/// The API server serves this kind of object.
#[derive(Clone)]
pub struct ServedKind {
    resource: ApiResource,
    is_namespaced: bool,
}

impl ServedKind {
    fn request(&self, namespace: Option<&str>) -> Request {
        let namespace = namespace.filter(|_| self.is_namespaced);
        Request::new(DynamicObject::url_path(&self.resource, namespace))
    }
}

impl Cluster {
    /// Returns the objects that `kubectl get WHAT` would list. Kinds are named in the plural.
    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        let mut plurals = "";
        let mut namespace = Some("default");
        let mut options = ListParams::default();
        let mut shows_managed_fields = false;
        let mut words = what.split_whitespace();
        while let Some(word) = words.next() {
            match word {
                "--namespace" => namespace = words.next(),
                "--all-namespaces" => namespace = None,
                "--selector" => options = options.labels(words.next().unwrap()),
                "--field-selector" => options = options.fields(words.next().unwrap()),
                "--show-managed-fields" => shows_managed_fields = true,
                _ => plurals = word,
            }
        }
        let mut objects = Vec::new();
        for plural in plurals.split(',') {
            let kind =
                self.served_kind(plural).unwrap_or_else(|| panic!("{plural} are not served"));
            let mut list = self.call(kind.request(namespace).list(&options).unwrap()).unwrap();
            for mut object in list["items"].as_array_mut().unwrap().drain(..) {
                object["apiVersion"] = kind.resource.api_version.as_str().into();
                object["kind"] = kind.resource.kind.as_str().into();
                if !shows_managed_fields {
                    object["metadata"].as_object_mut().unwrap().remove("managedFields");
                }
                objects.push(object);
            }
        }
        objects
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        let request =
            self.request_for(object).create(&PostParams::default(), object.to_string().into());
        self.call(request.unwrap()).unwrap();
    }

    /// Merges a patch into the object that has this one's kind and name.
    #[track_caller]
    pub fn patch(&self, object: &Value, patch: &Value) {
        let name = object["metadata"]["name"].as_str().unwrap();
        let request =
            self.request_for(object).patch(name, &PatchParams::default(), &Patch::Merge(patch));
        self.call(request.unwrap()).unwrap();
    }

    /// Deletes an object that [`Self::list`] has returned, unless it is gone already.
    pub(super) fn delete(&self, object: &Value, options: &DeleteParams) {
        let name = object["metadata"]["name"].as_str().unwrap();
        let _ = self.call(self.request_for(object).delete(name, options).unwrap());
    }

    /// Deletes a namespace's objects of one kind, without waiting for them to go.
    pub fn delete_all(&self, plural: &str, namespace: &str) {
        let request = self.served_kind(plural).unwrap().request(Some(namespace));
        let request = request.delete_collection(&DeleteParams::default(), &ListParams::default());
        let _ = self.call(request.unwrap());
    }

    pub(super) fn token(&self, namespace: &str, account: &str) -> String {
        let accounts = self.served_kind("serviceaccounts").unwrap().request(Some(namespace));
        let request =
            accounts.create_subresource("token", account, &PostParams::default(), b"{}".into());
        self.call(request.unwrap()).unwrap()["status"]["token"].as_str().unwrap().into()
    }

    /// Looks a kind up by its name or its plural. One that is not known yet may have been defined since.
    pub(super) fn served_kind(&self, name: &str) -> Option<ServedKind> {
        let mut kinds = self.served_kinds.lock();
        if !kinds.contains_key(name) {
            // The second of these has another kind that is named `Event`, and the first another `pods`.
            let discovery = Discovery::new(self.node.client.clone())
                .exclude(&["metrics.k8s.io", "events.k8s.io"]);
            let discovery = self.block_on(discovery.run()).unwrap();
            for (resource, capabilities) in
                discovery.groups().flat_map(|group| group.recommended_resources())
            {
                let kind =
                    ServedKind { resource, is_namespaced: capabilities.scope == Scope::Namespaced };
                kinds.insert(kind.resource.plural.clone(), kind.clone());
                kinds.insert(kind.resource.kind.clone(), kind);
            }
        }
        kinds.get(name).cloned()
    }

    fn request_for(&self, object: &Value) -> Request {
        let kind = self.served_kind(object["kind"].as_str().unwrap()).unwrap();
        kind.request(object["metadata"]["namespace"].as_str().or(Some("default")))
    }

    fn call(&self, request: http::Request<Vec<u8>>) -> kube::Result<Value> {
        let client = self.node.client.clone();
        let text = self.block_on(async move { client.request_text(request).await })?;
        Ok(text.parse().unwrap())
    }

    /// Unlike the runtime's own `block_on`, this may be called from inside another runtime.
    pub(super) fn block_on<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let (sender, result) = channel();
        self.runtime.spawn(async move { sender.send(task.await).is_ok() });
        result.recv().unwrap()
    }
}
