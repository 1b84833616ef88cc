//! The description of an admin route, which the server and the client both work from.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

/// An admin route that takes a `Request`, and answers with a `Reply` in an [`Envelope`](crate::Envelope).
#[derive(Debug)]
pub struct AdminRoute<Request, Reply> {
    /// The path, such as `/admin/getVol`.
    pub path: &'static str,
    /// The OpenAPI operation id. Rate limits are stored under it, so it never changes.
    pub name: &'static str,
    /// Whether the route changes anything.
    pub effect: Effect,
    /// How the request is sent.
    pub input: Input,
    /// What the route does, as the OpenAPI document says it.
    pub summary: &'static str,
    types: PhantomData<fn(Request) -> Reply>,
}

// Deriving these would ask the same of the two types, which the route does not hold.
impl<Request, Reply> Copy for AdminRoute<Request, Reply> {}

impl<Request, Reply> Clone for AdminRoute<Request, Reply> {
    fn clone(&self) -> Self {
        *self
    }
}

/// What a request does, and so whether it is safe to send twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It changes nothing.
    Read,
    /// It may change something.
    Change,
}

/// How a request's fields reach the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// As the parameters of a GET.
    Get,
    /// As the parameters of a GET or a POST.
    GetOrPost,
    /// As the JSON body of a POST.
    Json,
}

/// The request of a route that takes nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, IntoParams)]
pub struct NoParameters {}

impl<Request, Reply> AdminRoute<Request, Reply> {
    pub(crate) const fn new(
        (effect, input): (Effect, Input),
        (path, name): (&'static str, &'static str),
        summary: &'static str,
    ) -> Self {
        Self { path, name, effect, input, summary, types: PhantomData }
    }
}

/// Defines a constant for each route. Its doc comment is also its summary in the OpenAPI document.
macro_rules! routes {
    ($(
        #[doc = $summary:literal]
        $constant:ident: $effect:ident $input:ident $path:literal as $name:literal, $request:ty => $reply:ty;
    )+) => {$(
        #[doc = $summary]
        pub const $constant: $crate::AdminRoute<$request, $reply> = $crate::AdminRoute::new(
            ($crate::Effect::$effect, $crate::Input::$input),
            ($path, $name),
            $summary.trim_ascii(),
        );
    )+};
}
pub(crate) use routes;
