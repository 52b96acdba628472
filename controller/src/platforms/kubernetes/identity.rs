//! This is an id for an instance that does not depend on which controller found it.

use rouse_shared::name::InstanceId;
use sha2::{Digest, Sha256};

/// Returns the id of the life of a pod's container that follows so many `exits`.
pub fn known_as(uid: &str, exits: u32) -> InstanceId {
    let digest = Sha256::digest(format!("{uid}/{exits}"));
    InstanceId(digest[..8].iter().fold(0, |id, &byte| id << 8 | u64::from(byte)))
}
