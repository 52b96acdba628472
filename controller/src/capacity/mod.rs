//! This works out how many replicas fit in the room that is left, alone or shared. It gives
//! Fission's Functions their ceilings, as `rouse capacity`, and Rouse's own services theirs,
//! through the allocator.
//!
//! A [`View`] is what has been read, from a file or from the API. Everything from there to a
//! [`CeilingResult`] or to [`Shares`] is pure.

mod amounts;
mod anti_affinity;
mod constraints;
mod fission;
mod fit;
mod labels;
mod list;
mod objects;
mod packing;
mod pending;
mod pod;
mod quota;
mod room;
mod shape;
mod share;
#[cfg(test)]
mod tests;
mod view;

pub use amounts::Quantity;
pub use fission::{Ceiling, CeilingResult, Settings, calculate};
pub use fit::NodeReplicas;
pub use room::Model;
pub use shape::Template;
pub use share::{Rank, ReplicaDemand};
pub use view::{View, ViewKind};
pub(crate) use {
    fit::TallyCache,
    room::{Placed, Room},
    shape::Shape,
    share::Shares,
};
