//! The state directory holds this about a pool's member that has been claimed.

use std::path::Path;

use rouse_shared::function::Function;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::store::{self, Durability};
use crate::task::BlockingQueue;

/// This is written beside a member's record before the member is told its tenant, so that no crash
/// can leave one that knows a tenant among the free ones.
#[derive(Serialize, Deserialize)]
pub struct AssignmentRecord {
    function: Function,
    is_complete: bool,
}

/// This is the state in which an earlier controller left a member.
pub enum FoundClaim {
    None,
    Assigned(Function),
    /// The member may or may not know a tenant, and so is of no use.
    InDoubt,
}

impl AssignmentRecord {
    pub fn read(path: &Path) -> FoundClaim {
        if !path.exists() {
            return FoundClaim::None;
        }
        match store::read::<Self>(path) {
            Ok(Some(Self { function, is_complete: true })) => FoundClaim::Assigned(function),
            _ => FoundClaim::InDoubt,
        }
    }

    /// Records at `path` that an assignment has begun, awaits `assignment`, and records that it is complete. `disk` and
    /// `stop` are the member's. The error is worded to follow "it".
    pub async fn keep_around(
        assignment: impl Future<Output = Result<(), String>>,
        function: &Function,
        path: &Path,
        disk: &BlockingQueue,
        stop: &CancellationToken,
    ) -> Result<(), String> {
        let write = async |is_complete| {
            let record = Self { function: function.clone(), is_complete };
            let (path, stop) = (path.to_owned(), stop.clone());
            // Once the member is being stopped, its files may already have been removed.
            disk.run(move || if stop.is_cancelled() { Ok(()) } else { record.write(&path) }).await
        };
        write(false).await?;
        assignment.await?;
        write(true).await
    }

    fn write(&self, path: &Path) -> Result<(), String> {
        store::write(path, self, Durability::Crash).map_err(|cause| {
            format!("could not be assigned: cannot write {}: {cause}", path.display())
        })
    }
}
