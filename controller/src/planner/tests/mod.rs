//! This is the planner on a virtual clock, between a model proxy and a model platform.

mod busy;
mod cluster;
mod containers;
mod gateways;
mod laws;
mod lifecycle;
mod probation;
mod releases;
mod scaling;
mod stacks;
mod world;
