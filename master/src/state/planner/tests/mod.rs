mod initial;
mod moves;
mod properties;
mod voters;
mod world;
