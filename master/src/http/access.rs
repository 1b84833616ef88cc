//! Who may use which route.
//!
//! An operator's token opens everything. A user's keys open the data routes of that user's volumes.
//! With no token set, a request that shows nothing is taken to be an operator's.

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use subtle::ConstantTimeEq;

use super::catalogue::Route;
use super::parameters::Parameters;
use super::{ApiError, Kind, page};
use crate::admin;
use crate::deadline::Deadline;
use crate::metadata::{AccessKey, View, VolumeId, VolumeName};
use crate::node::Node;

#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) tokens: Vec<String>,
    pub(crate) public_reads: bool,
}

/// A user's request is let in for one volume, and not for a later one of the same name.
type Verdict = Result<Option<VolumeId>, ApiError>;

fn refuse(reason: &str) -> Verdict {
    Err(ApiError::new(Kind::Unauthorized, reason))
}

fn is_same(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

fn bearer(request: &Parts) -> Option<&str> {
    let (scheme, credential) =
        request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim())
}

impl Access {
    /// `pattern` is the path as the router matched it.
    pub(super) async fn check(
        &self,
        request: &Parts,
        pattern: &str,
        node: Option<&Node>,
        deadline: Option<Deadline>,
    ) -> Verdict {
        let is_token = |given: &str| self.tokens.iter().any(|token| is_same(given, token));
        let bearer = bearer(request);
        if bearer.is_some_and(is_token) {
            return Ok(None);
        }
        if let Some(keys) = bearer.and_then(|bearer| bearer.split_once(':')) {
            return check_user(keys, request.uri.path(), node, deadline).await;
        }
        let is_public = || {
            page::is_view(pattern)
                || Route::serving(&request.method, pattern).is_some_and(|route| route.is_view)
        };
        if self.tokens.is_empty()
            || Parameters::of(&request.uri).text("clientIDKey").is_some_and(is_token)
            || (self.public_reads && is_public())
        {
            return Ok(None);
        }
        refuse("the route needs `Authorization: Bearer` with a token from the node's --token-file")
    }
}

async fn check_user(
    (access_key, secret_key): (&str, &str),
    path: &str,
    node: Option<&Node>,
    deadline: Option<Deadline>,
) -> Verdict {
    let volume = path.strip_prefix("/v1/volumes/").and_then(|rest| rest.split('/').next());
    let Some(volume) = volume else {
        return refuse("a user's keys open only the data routes of that user's volumes");
    };
    let Some(node) = node else {
        // No data route is served yet, and the answer says why.
        return Ok(None);
    };
    let (access_key, volume) =
        (access_key.parse::<AccessKey>().ok(), volume.parse::<VolumeName>().ok());
    let judge = |view: &View| {
        let user =
            access_key.as_ref().and_then(|key| view.user_with(key)).map(|user| &user.profile);
        let Some(user) = user.filter(|user| is_same(secret_key, user.secret_key.as_str())) else {
            return refuse("no user has these keys");
        };
        match volume.as_ref().and_then(|name| view.volumes.get(name)) {
            Some(volume) if volume.settings.owner == user.id => Ok(Some(volume.id)),
            _ => refuse("the user owns no volume of that name"),
        }
    };
    let refusal = match judge(&node.metadata.view()) {
        Err(refusal) => refusal,
        allowed => return allowed,
    };
    // The user or the volume may have been made a moment ago, through another node.
    let view = Box::pin(node.metadata.current_view(deadline.unwrap_or_else(admin::deadline))).await;
    view.map_or(Err(refusal), |view| judge(&view))
}
