//! This is one pool: its ReplicaSets, its pods, and how large it should be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::observed::PoolSet;
use super::{PoolContext, PoolInput};
use crate::planner::Claims;
use crate::platforms::kubernetes::api::{Kind, Scope};

/// A ReplicaSet that shrinks may delete a pod that it has not yet seen claimed.
const CALM_BEFORE_SHRINKING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PoolState {
    pub sets: BTreeMap<String, PoolSet>,
    /// These are the names of all its pods.
    pub pods: BTreeSet<String>,
    /// So many claims in a row have been blocked.
    pub failures: u32,
    /// The driver and the allocator have been told that it exists.
    pub is_reported: bool,
    /// There is room for so many unclaimed pods.
    pub ceiling: Option<u32>,
    claims: Claims,
    claimed_at: Option<Instant>,
    /// The size is written once for each change, so that someone else who writes it is not fought.
    size: Option<u32>,
    is_resizing: bool,
}

impl PoolState {
    pub fn exists(&self) -> bool {
        !self.sets.is_empty() || !self.pods.is_empty()
    }

    /// Says whether a pod of this ReplicaSet is of a release that has been replaced.
    pub fn has_moved_on_from(&self, replica_set: &str) -> bool {
        let has_other = || self.sets.values().any(|set| set.replicas > 0);
        self.sets.get(replica_set).is_none_or(|set| set.replicas == 0)
            && !replica_set.is_empty()
            && has_other()
    }

    pub fn note_claim(&mut self, now: Instant) {
        self.claims.record(now.into_std());
        self.claimed_at = Some(now);
    }

    pub fn resized(&mut self, has_failed: bool) {
        self.is_resizing = false;
        if has_failed {
            self.size = None;
        }
    }

    /// Sizes a pool that asks for it, and returns when to look again.
    pub fn resize(
        &mut self,
        name: &str,
        context: &Arc<PoolContext>,
        now: Instant,
    ) -> Option<Instant> {
        let newest = self.sets.values().max_by_key(|set| set.revision);
        let sizing = newest.and_then(|set| set.sizing.clone());
        let mistake = sizing
            .as_ref()
            .and_then(|sizing| sizing.as_ref().err())
            .map(|mistake| format!("the pool {name}: {mistake}"));
        context.handles.warnings.set(None, &format!("bounds of {name}"), mistake);
        let (deployment, least, most) = sizing?.ok()?;
        let (claims, falls_at) =
            self.claims.recent(context.assigner.settings.size_window, now.into_std());
        let wanted = claims.min(self.ceiling.unwrap_or(most)).clamp(least, most);
        let size = self.size.or(newest.map(|set| set.replicas));
        let calm_at = self
            .claimed_at
            .map(|at| at + CALM_BEFORE_SHRINKING)
            .filter(|at| *at > now && Some(wanted) < size);
        if size != Some(wanted) && calm_at.is_none() && !self.is_resizing {
            self.size = Some(wanted);
            self.is_resizing = true;
            tokio::spawn(write_size(context.clone(), name.into(), deployment, wanted));
        }
        calm_at.or(falls_at.map(Instant::from_std))
    }
}

async fn write_size(context: Arc<PoolContext>, pool: String, deployment: String, replicas: u32) {
    let scope =
        Scope::of(Kind::Deployment, pool.split('/').next().unwrap_or_default()).under("scale");
    let api_error = context
        .handles
        .api
        .merge(scope, &deployment, &json!({ "spec": { "replicas": replicas } }))
        .await
        .err();
    context.handles.warnings.set(
        None,
        &format!("size of {pool}"),
        api_error.as_ref().map(|api_error| api_error.message.clone()),
    );
    if let Some(api_error) = &api_error {
        tokio::time::sleep(api_error.pause(u32::MAX)).await;
    }
    context.send(PoolInput::Resized(pool, api_error.is_some()));
}
