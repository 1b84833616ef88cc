//! State machines whose commands, replies and state are Rust types, behind the feature `serde`.
//!
//! `machine` makes every [`TypedMachine`] a state machine, `handle` has the handles that send it values, and
//! `codec` turns values into bytes and back. This folder only wraps the library, which does not depend on it.

mod codec;
mod handle;
mod machine;

pub use handle::{Typed, TypedSession};
pub use machine::TypedMachine;
