mod births;
mod moves;
mod properties;
mod voters;
mod world;
