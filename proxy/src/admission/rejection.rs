//! This says why a request is not let in, or stops waiting.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    ServiceBusy,
    GatewayBusy,
    TooManyStreams,
    GatewayStreamsFull,
    NoCapacity,
    Stopped,
    Removed,
    NoGoodRelease,
    StartFailed,
    DependencyFailed,
    StartTimeout,
}
