//! Tests of the planner. They run on [`world`], a model cluster in memory that carries plans out and
//! checks each one. [`moves`] has particular cases, and [`properties`] has seeded random clusters.

mod initial;
mod moves;
mod properties;
mod voters;
mod world;
