//! This divides a route's requests between its services.

use sha2::{Digest, Sha256};

use super::{Request, Route};
use crate::config::Affinity;
use crate::name::ServiceId;

/// This is 2^32 divided by the golden ratio. Its multiples spread more evenly than chance would, and have no period for
/// a client's own rhythm to fall in with.
const GOLDEN_STEP: u32 = 0x9E37_79B9;

/// A request's service is chosen by this.
#[derive(Clone, Copy)]
pub enum Draw<'a> {
    /// This counts the route's requests.
    Turn(u32),
    /// This is the value of the header or cookie that keeps a client on one side.
    Client(&'a [u8]),
}

/// This is the part of a route that chooses between its services.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Split {
    /// These are the services whose weights are above 0.
    sides: Vec<(ServiceId, u32)>,
    pub affinity: Option<Affinity>,
    pub set_cookie: bool,
}

impl Split {
    /// Returns nothing for a route that has only one service.
    pub fn of(route: &Route) -> Option<Self> {
        let sides = route.services.iter().filter(|(_, weight)| **weight > 0);
        (route.services.len() > 1).then(|| Self {
            sides: sides.map(|(id, weight)| (id.clone(), *weight)).collect(),
            affinity: route.affinity.clone(),
            set_cookie: route.set_cookie,
        })
    }

    /// Returns the value that keeps the request's client on one side, if it has one.
    pub fn client_of<'r>(&self, request: &'r impl Request) -> Option<&'r [u8]> {
        request.affinity_key(self.affinity.as_ref()?).filter(|key| !key.is_empty())
    }

    /// Chooses among the services that `exist`, so the share of any other goes to those.
    pub fn choose(
        &self,
        draw: Draw<'_>,
        exists: impl Fn(&ServiceId) -> bool,
    ) -> Option<&ServiceId> {
        let sides = || self.sides.iter().filter(|(id, _)| exists(id));
        match draw {
            Draw::Turn(turn) => {
                let total: u64 = sides().map(|(_, weight)| u64::from(*weight)).sum();
                let point = (u64::from(turn.wrapping_mul(GOLDEN_STEP)) * total) >> u32::BITS;
                let mut passed = 0;
                sides().find_map(|(id, weight)| {
                    passed += u64::from(*weight);
                    (point < passed).then_some(id)
                })
            }
            Draw::Client(key) => {
                let client = Sha256::new_with_prefix(key);
                let scores = sides().map(|(id, weight)| (id, score(client.clone(), id, *weight)));
                scores.max_by(|(_, one), (_, other)| one.total_cmp(other)).map(|(id, _)| id)
            }
        }
    }
}

/// This is weighted rendezvous hashing: when one weight changes, clients move only to that service or only away from it.
/// It has no seed, so that every gateway, and every release, chooses alike.
fn score(client: Sha256, service: &ServiceId, weight: u32) -> f64 {
    let hash: [u8; 32] = client.chain_update(service.as_str()).finalize().into();
    let bits = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
    let between_0_and_1 = (f64::from(bits) + 0.5) / (f64::from(u32::MAX) + 1.0);
    f64::from(weight) / -between_0_and_1.ln()
}
