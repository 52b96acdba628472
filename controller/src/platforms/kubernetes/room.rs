//! This reads a cluster's room: by watching where that is allowed, and by listing where it is not.

use std::borrow::Cow;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use kube::Resource;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::Event;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};

use super::api::{self, ApiError, Scope};
use super::list_watch::ListWatch;
use crate::allocator::{LiveView, RoomSource};
use crate::capacity::{Model, View, ViewKind};

const RELIST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Pace {
    /// A kind that may not be watched is listed this often.
    pub interval: Duration,
    pub request_timeout: Duration,
    /// Each read is tried so many times. A write is never tried again within its cycle.
    pub attempts: u32,
}

pub struct ClusterRoom {
    pub client: kube::Client,
    pub pace: Pace,
    /// With a label selector for Fission's Functions, those and their Environments are read too.
    pub functions: Option<String>,
}

/// An object stays JSON until the capacity model reads it, so one that is malformed spoils no list.
#[derive(Clone, Debug)]
struct RawObject {
    /// The watcher needs only the resource version.
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl ClusterRoom {
    pub fn new(client: kube::Client) -> Self {
        let pace = Pace {
            interval: Duration::from_secs(15),
            request_timeout: Duration::from_secs(30),
            attempts: 3,
        };
        Self { client, pace, functions: None }
    }

    pub async fn read_once(&self, model: Model, room: &LiveView) -> Result<(), ApiError> {
        let read = async |kinds: (ViewKind, api::Kind)| {
            room.replace(kinds.0, self.list(kinds.0, &mut self.list_watch(kinds.1)).await?);
            Ok(())
        };
        try_join_all(self.kinds(model).into_iter().map(read)).await.map(drop)
    }

    /// Returns the kinds that are read, as the model and the API know each.
    fn kinds(&self, model: Model) -> Vec<(ViewKind, api::Kind)> {
        let mut kinds = vec![(ViewKind::Node, api::Kind::Node), (ViewKind::Pod, api::Kind::Pod)];
        if model == Model::Scheduler {
            kinds.push((ViewKind::ResourceQuota, api::Kind::ResourceQuota));
            kinds.push((ViewKind::LimitRange, api::Kind::LimitRange));
        }
        if self.functions.is_some() {
            kinds.push((ViewKind::Function, api::Kind::Function));
            kinds.push((ViewKind::Environment, api::Kind::Environment));
        }
        kinds
    }

    fn list_watch(&self, kind: api::Kind) -> ListWatch<'static, RawObject> {
        let objects = kube::Api::all_with(self.client.clone(), &kind.resource());
        let labels = self.functions.as_deref().filter(|_| kind == api::Kind::Function);
        ListWatch::new(Scope::everywhere(kind), objects, labels)
    }

    async fn follow_kind(
        &self,
        kind: ViewKind,
        mut objects: ListWatch<'_, RawObject>,
        room: &LiveView,
    ) {
        let mut may_watch = true;
        loop {
            match self.list(kind, &mut objects).await {
                Ok(listed) => room.replace(kind, listed),
                Err(api_error) => {
                    room.fail(kind, api_error.message);
                    sleep(self.pace.interval.min(5 * RELIST_PAUSE)).await;
                    continue;
                }
            }
            while may_watch {
                match objects.next().await {
                    Ok(Event::Apply(object)) => room.put(kind, object.json.get()),
                    Ok(Event::Delete(object)) => room.remove(kind, object.json.get()),
                    // The watcher has begun a list of its own, which `list` begins again.
                    Ok(Event::Init | Event::InitApply(_) | Event::InitDone) => break,
                    Err(ApiError { code: 403, .. }) => may_watch = false,
                    Err(api_error) => {
                        room.fail(kind, api_error.message);
                        break;
                    }
                }
            }
            sleep(if may_watch { RELIST_PAUSE } else { self.pace.interval }).await;
        }
    }

    /// Returns all the objects of a kind, or none.
    async fn list(
        &self,
        kind: ViewKind,
        objects: &mut ListWatch<'_, RawObject>,
    ) -> Result<View, ApiError> {
        let mut listed = View::default();
        let mut attempt = 1;
        objects.restart();
        loop {
            let event = timeout(self.pace.request_timeout, objects.next()).await;
            match event.unwrap_or_else(|_| Err(ApiError::timeout())) {
                Ok(Event::Init) => listed = View::default(),
                Ok(Event::InitApply(object)) => {
                    listed.put(kind, object.json.get());
                }
                Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_)) => return Ok(listed),
                // A list whose later pages have expired is begun again, even if nothing else is.
                Err(api_error) if api_error.code == 410 && attempt <= self.pace.attempts => {
                    attempt += 1
                }
                Err(api_error)
                    if matches!(api_error.code, 0 | 429 | 500 | 502..=504)
                        && attempt < self.pace.attempts =>
                {
                    objects.restart();
                    sleep(api_error.pause(attempt + 2)).await;
                    attempt += 1;
                }
                Err(api_error) => return Err(api_error),
            }
        }
    }
}

#[async_trait(?Send)]
impl RoomSource for ClusterRoom {
    fn is_one_machine(&self) -> bool {
        false
    }

    async fn follow(&self, model: Model, room: &LiveView) {
        let kinds = self.kinds(model);
        room.expect(kinds.iter().map(|(kind, _)| *kind));
        let follow = |(kind, api_kind)| self.follow_kind(kind, self.list_watch(api_kind), room);
        join_all(kinds.into_iter().map(follow)).await;
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let object: Object = serde_json::from_str(json.get()).map_err(D::Error::custom)?;
        let resource_version = object.metadata.resource_version;
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, json })
    }
}

impl Resource for RawObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
