//! This lists and then watches the objects of one kind, with kube's watcher.

use std::fmt::Debug;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kube::Resource;
use kube::runtime::watcher::{self, Event, watcher};
use serde::de::DeserializeOwned;

use super::api::{ApiError, Scope};

/// Whole objects are in memory only a page at a time.
const PAGE: u32 = 250;

/// After any failure the objects are listed again, so no change is missed, however old the watch was.
/// Pausing before that is up to the caller.
pub struct ListWatch<'a, K> {
    scope: Scope<'a>,
    api: kube::Api<K>,
    config: watcher::Config,
    events: Option<BoxStream<'static, watcher::Result<Event<K>>>>,
}

impl<'a, K> ListWatch<'a, K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    /// `scope` says what `api` reads, for the messages of errors. `labels` is a selector.
    pub fn new(scope: Scope<'a>, api: kube::Api<K>, labels: Option<&str>) -> Self {
        let config = watcher::Config {
            label_selector: labels.map(String::from),
            page_size: Some(PAGE),
            ..watcher::Config::default()
        };
        Self { scope, api, config, events: None }
    }

    /// Has the next event be the beginning of a new list.
    pub fn restart(&mut self) {
        self.events = None;
    }

    /// Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Event<K>, ApiError> {
        let events = self
            .events
            .get_or_insert_with(|| watcher(self.api.clone(), self.config.clone()).boxed());
        let api_error = match events.next().await {
            Some(Ok(event)) => return Ok(event),
            Some(Err(watcher::Error::InitialListFailed(error))) => {
                self.scope.api_error("list", &error)
            }
            Some(Err(
                watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error),
            )) => self.scope.api_error("watch", &error),
            Some(Err(watcher::Error::WatchError(status))) => {
                self.scope.api_error("watch", &kube::Error::Api(status))
            }
            Some(Err(other @ watcher::Error::NoResourceVersion)) => {
                ApiError::transient(other.to_string())
            }
            None => ApiError::transient("a watch has ended"),
        };
        self.restart();
        Err(api_error)
    }
}
