//! This is the control loop: observe, plan, apply, publish. Nothing here touches a user's request.
//!
//! The [`planner`] decides, without I/O. The [`driver`] feeds it what the link, the platform, the
//! configuration and the admin API have to say, and carries out what it answers.
//!
//! Each of these modules uses only those that come after it in the list, and a test holds them to that.
//!
//! | Module | Its job |
//! |---|---|
//! | `server` | The process: its listeners, its signals and its exit |
//! | `platforms` | One folder for each platform, and the choice between them |
//! | `admin` | The admin API and the dashboard |
//! | `controller` | Becoming the owner, taking over a platform, and running the driver on it |
//! | `link` | Connections from proxies, and relaying them to the owner |
//! | `reload` | Keeping the configuration current |
//! | `driver` | The one task that owns the planner, and routes its actions |
//! | `platform` | What every platform implements, and helpers for doing so |
//! | `pools` | Claiming instances from pools for functions |
//! | `allocator` | Turning bids for room into ceilings |
//! | `history`, `metrics` | What people and Prometheus look at |
//! | `api`, `store` | The types of the admin API, and the stored formats |
//! | `planner` | Deciding what should run |
//! | `capacity` | How many replicas fit, without I/O |
//! | `backoff`, `lock`, `task`, `timer`, `warnings` | Small tools |

mod admin;
pub mod allocator;
pub mod api;
mod backoff;
pub mod capacity;
pub mod controller;
pub mod driver;
mod history;
#[cfg(test)]
mod layers;
pub mod link;
mod lock;
mod metrics;
pub mod planner;
pub mod platform;
pub mod platforms;
pub mod pools;
mod reload;
mod server;
mod store;
mod task;
mod timer;
pub mod warnings;

pub use admin::Token;
pub use link::Peers;
pub use lock::{Lock, LockRole};
pub use pools::SigningKey;
pub use reload::{load, load_last_good, save_as_last_good};
pub use server::{Error, run};
