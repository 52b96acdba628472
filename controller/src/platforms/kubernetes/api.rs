//! These are calls to the API server. Every write goes through here, and needs the Lease.

use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ConfigMap, Event, LimitRange, Namespace, Node, Pod, ResourceQuota, Service,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams, Preconditions,
};
use rouse_shared::config::WorkloadKind;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::lease::LeaseTerm;
use crate::backoff;
use crate::planner::Obstacle;

/// The API server records Rouse's fields under this name.
pub const MANAGER: &str = "rouse";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// The pause stays short, because a held request may be waiting for the server to come back.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    NetworkPolicy,
    Deployment,
    StatefulSet,
    ReplicaSet,
    Pod,
    PodMetrics,
    Service,
    EndpointSlice,
    Autoscaler,
    Namespace,
    Event,
    Lease,
    Node,
    ResourceQuota,
    LimitRange,
    /// This kind and the next are Fission's.
    Environment,
    Function,
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        match self {
            Self::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
            Self::NetworkPolicy => ApiResource::erase::<NetworkPolicy>(&()),
            Self::Deployment => ApiResource::erase::<Deployment>(&()),
            Self::StatefulSet => ApiResource::erase::<StatefulSet>(&()),
            Self::ReplicaSet => ApiResource::erase::<ReplicaSet>(&()),
            Self::Pod => ApiResource::erase::<Pod>(&()),
            Self::PodMetrics => ApiResource::from_gvk_with_plural(
                &GroupVersionKind::gvk("metrics.k8s.io", "v1beta1", "PodMetrics"),
                "pods",
            ),
            Self::Service => ApiResource::erase::<Service>(&()),
            Self::EndpointSlice => ApiResource::erase::<EndpointSlice>(&()),
            Self::Autoscaler => ApiResource::erase::<HorizontalPodAutoscaler>(&()),
            Self::Namespace => ApiResource::erase::<Namespace>(&()),
            Self::Event => ApiResource::erase::<Event>(&()),
            Self::Lease => ApiResource::erase::<Lease>(&()),
            Self::Node => ApiResource::erase::<Node>(&()),
            Self::ResourceQuota => ApiResource::erase::<ResourceQuota>(&()),
            Self::LimitRange => ApiResource::erase::<LimitRange>(&()),
            Self::Environment | Self::Function => ApiResource::from_gvk(&GroupVersionKind::gvk(
                "fission.io",
                "v1",
                &format!("{self:?}"),
            )),
        }
    }
}

impl From<WorkloadKind> for Kind {
    fn from(kind: WorkloadKind) -> Self {
        match kind {
            WorkloadKind::Deployment => Self::Deployment,
            WorkloadKind::StatefulSet => Self::StatefulSet,
        }
    }
}

/// A scope is the objects of one kind in one namespace, or a subresource of theirs.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub kind: Kind,
    /// An empty namespace stands for all of them.
    pub namespace: &'a str,
    pub subresource: Option<&'static str>,
}

impl<'a> Scope<'a> {
    pub fn of(kind: Kind, namespace: &'a str) -> Self {
        Self { kind, namespace, subresource: None }
    }

    pub fn everywhere(kind: Kind) -> Self {
        Self::of(kind, "")
    }

    pub fn under(self, subresource: &'static str) -> Self {
        Self { subresource: Some(subresource), ..self }
    }

    pub fn objects(self, client: &kube::Client) -> kube::Api<DynamicObject> {
        match self.namespace {
            "" => kube::Api::all_with(client.clone(), &self.kind.resource()),
            namespace => {
                kube::Api::namespaced_with(client.clone(), namespace, &self.kind.resource())
            }
        }
    }

    /// Makes a call, and gives it until `deadline`.
    pub async fn call<T>(
        self,
        verb: &str,
        deadline: Instant,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        match timeout_at(deadline, call).await {
            Ok(outcome) => outcome.map_err(|error| self.api_error(verb, &error)),
            Err(_) => Err(ApiError::timeout()),
        }
    }

    pub fn api_error(self, verb: &str, error: &kube::Error) -> ApiError {
        let kube::Error::Api(status) = error else {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| {
                cause.source()
            });
            let root = causes.last().map(ToString::to_string).unwrap_or_default();
            return ApiError::transient(format!("the Kubernetes API is unreachable ({root})"));
        };
        let ApiResource { plural, group, .. } = self.kind.resource();
        let (place, role) = match self.namespace {
            "" => ("the cluster".into(), "a ClusterRole"),
            namespace => (format!("the namespace {namespace}"), "a Role there"),
        };
        let resource = self
            .subresource
            .map_or(plural.clone(), |subresource| format!("{plural}/{subresource}"));
        let message = match status.code {
            401 => "the Kubernetes API does not accept Rouse's credentials; renew them".into(),
            // Admission answers 403 as well, for reasons of its own.
            403 if status.message.contains(" cannot ") => format!(
                "Rouse may not {verb} {resource} in {place}; give its account {role} with the verb \
                 \"{verb}\" on the resource \"{resource}\" of the API group \"{group}\""
            ),
            429 => "the Kubernetes API asks Rouse to slow down (429)".into(),
            code => {
                format!("cannot {verb} {resource} in {place} ({code}): {:.500}", status.message)
            }
        };
        let asked = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        ApiError {
            message,
            code: status.code,
            retry_after: Duration::from_secs(asked.min(30).into()),
        }
    }
}

/// This says why a call failed, and what to do about it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub message: String,
    /// This is the HTTP status, or 0 if there was no answer.
    pub code: u16,
    retry_after: Duration,
}

impl ApiError {
    pub fn transient(message: impl Into<String>) -> Self {
        Self { message: message.into(), code: 0, retry_after: Duration::ZERO }
    }

    pub fn timeout() -> Self {
        Self::transient("the Kubernetes API does not answer in time")
    }

    pub fn refusal(message: String) -> Self {
        Self { code: 403, ..Self::transient(message) }
    }

    /// Says whether someone has to change something before the call can succeed.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, 400 | 403 | 404 | 413 | 422)
    }

    /// Says whether the object has changed since the version that the write required.
    pub fn is_conflict(&self) -> bool {
        self.code == 409
    }

    /// Says whether the object is gone, or its namespace is going.
    pub fn is_about_deleted(&self) -> bool {
        self.code == 404 || (self.code == 403 && self.message.contains("is being terminated"))
    }

    /// Says whether the write is known not to have happened.
    pub fn had_no_effect(&self) -> bool {
        self.is_refusal() || self.is_conflict()
    }

    /// Returns the pause before the next attempt, after so many failures in a row.
    pub fn pause(&self, failures: u32) -> Duration {
        let longest = if self.is_refusal() { PAUSE_AFTER_REFUSAL } else { LONGEST_PAUSE };
        let pause = backoff::doubled(FIRST_PAUSE, failures.saturating_sub(1), longest);
        pause.mul_f64(0.75 + fastrand::f64() / 4.0).max(self.retry_after)
    }

    pub fn obstacle(&self) -> Obstacle {
        let message = format!("cannot be started: {}", self.message);
        if self.is_refusal() { Obstacle::fatal(message) } else { Obstacle::transient(message) }
    }
}

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    pub(super) term: watch::Receiver<LeaseTerm>,
}

impl Api {
    pub fn new(client: kube::Client, term: watch::Receiver<LeaseTerm>) -> Self {
        Self { client, term }
    }

    /// Returns a client for a writer that is alone, or whose every write has a precondition.
    pub fn without_lease(client: kube::Client) -> Self {
        const FOR_EVER: Duration = Duration::from_hours(24 * 365 * 30);
        Self::new(client, watch::channel(LeaseTerm::until(Instant::now() + FOR_EVER)).1)
    }

    pub fn may_write(&self) -> bool {
        Instant::now() < self.term.borrow().until
    }

    pub(super) async fn read<T>(
        &self,
        verb: &str,
        scope: Scope<'_>,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        scope.call(verb, Instant::now() + CALL_TIMEOUT, call).await
    }

    pub(super) async fn get(
        &self,
        scope: Scope<'_>,
        name: &str,
    ) -> Result<Option<DynamicObject>, ApiError> {
        self.read("get", scope, scope.objects(&self.client).get_opt(name)).await
    }

    pub(super) async fn list(
        &self,
        scope: Scope<'_>,
        which: &ListParams,
    ) -> Result<Vec<DynamicObject>, ApiError> {
        Ok(self.read("list", scope, scope.objects(&self.client).list(which)).await?.items)
    }

    pub(super) async fn create(
        &self,
        scope: Scope<'_>,
        object: &DynamicObject,
    ) -> Result<DynamicObject, ApiError> {
        let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
        self.write("create", scope, scope.objects(&self.client).create(&params, object)).await
    }

    /// Uses server-side apply, which takes back any field that someone else has changed.
    pub(super) async fn apply(
        &self,
        scope: Scope<'_>,
        name: &str,
        object: &Value,
    ) -> Result<DynamicObject, ApiError> {
        let params = PatchParams::apply(MANAGER).force();
        let patch = Patch::Apply(object);
        let outcome = self
            .write("patch", scope, scope.objects(&self.client).patch(name, &params, &patch))
            .await;
        outcome.map_err(|api_error| match api_error.code {
            // Applying what is not there yet takes both verbs.
            403 => ApiError {
                message: api_error
                    .message
                    .replace("the verb \"patch\"", "the verbs \"create\" and \"patch\""),
                ..api_error
            },
            _ => api_error,
        })
    }

    pub async fn merge(
        &self,
        scope: Scope<'_>,
        name: &str,
        patch: &Value,
    ) -> Result<DynamicObject, ApiError> {
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let objects = scope.objects(&self.client);
        let patch = Patch::Merge(patch);
        match scope.subresource {
            Some(part) => {
                self.write("patch", scope, objects.patch_subresource(part, name, &params, &patch))
                    .await
            }
            None => self.write("patch", scope, objects.patch(name, &params, &patch)).await,
        }
    }

    /// Deletes an object, but not another that has come to have its name.
    pub(super) async fn delete(
        &self,
        scope: Scope<'_>,
        name: &str,
        uid: &str,
    ) -> Result<(), ApiError> {
        let this_one = Preconditions { uid: Some(uid.into()), resource_version: None };
        let params = DeleteParams::background().preconditions(this_one);
        match self.write("delete", scope, scope.objects(&self.client).delete(name, &params)).await {
            Err(api_error) if !matches!(api_error.code, 404 | 409) => Err(api_error),
            _ => Ok(()),
        }
    }

    /// Has a pod deleted, unless a disruption budget forbids that.
    pub(super) async fn evict(
        &self,
        namespace: &str,
        name: &str,
        uid: &str,
    ) -> Result<(), ApiError> {
        let scope = Scope::of(Kind::Pod, namespace).under("eviction");
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": { "name": name },
            "deleteOptions": { "preconditions": { "uid": uid } },
        });
        let pods = scope.objects(&self.client);
        let params = PostParams::default();
        let call = pods.create_subresource::<_, Value>("eviction", name, &params, &eviction);
        self.write("create", scope, call).await.map(drop)
    }

    /// No write begins after the Lease's term has ended, and one that is under way then is broken
    /// off.
    async fn write<T>(
        &self,
        verb: &str,
        scope: Scope<'_>,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        if !self.may_write() {
            return Err(ApiError::transient(
                "Rouse cannot renew its Lease, and writes nothing until it has",
            ));
        }
        let until = self.term.borrow().until;
        scope.call(verb, until, call).await
    }
}
