//! The state directory holds this about a pool's member that has been claimed.

use std::path::Path;

use rouse_shared::function::Function;
use serde::{Deserialize, Serialize};

use crate::store::{self, Durability};

/// This is written beside a member's record before the member is told its tenant, so that no crash
/// can leave one that knows a tenant among the free ones.
#[derive(Serialize, Deserialize)]
pub struct AssignmentRecord {
    pub function: Function,
    pub is_complete: bool,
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

    /// The error is worded to follow "it".
    pub fn write(&self, path: &Path) -> Result<(), String> {
        store::write(path, self, Durability::Crash).map_err(|cause| {
            format!("could not be assigned: cannot write {}: {cause}", path.display())
        })
    }
}
