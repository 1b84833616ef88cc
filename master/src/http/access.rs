//! Who may use which route.
//!
//! An operator's token opens everything. A user's keys open the data routes of the volumes that the
//! user owns or has a grant on. With no token set, a request that shows nothing is taken to be an operator's.

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::catalogue::Route;
use super::parameters::Parameters;
use super::{ApiError, Kind, page};
use crate::admin;
use crate::deadline::Deadline;
use crate::metadata::{AccessKey, Permission, SecretKey, View, VolumeId, VolumeName};
use crate::node::Node;
use crate::router::RouteError;

/// The query parameter in which CubeFS's clients send a token.
pub(super) const TOKEN_PARAMETER: &str = "clientIDKey";

#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) tokens: watch::Receiver<Vec<String>>,
    pub(crate) public_reads: bool,
}

/// A user's request that has been let in, for one volume and not for a later one of the same name.
#[derive(Clone)]
pub(super) struct Admitted {
    claim: Claim,
    pub(super) volume: VolumeId,
}

/// The keys that a request shows, and the volume that it names, unless that is no volume's name.
#[derive(Clone)]
struct Claim {
    access_key: AccessKey,
    secret_key: SecretKey,
    volume: Option<VolumeName>,
}

/// `None` for an operator.
type Verdict = Result<Option<Admitted>, ApiError>;

const UNKNOWN_KEYS: &str = "no user has these keys";

fn refuse<T>(reason: &str) -> Result<T, ApiError> {
    Err(ApiError::new(Kind::Unauthorized, reason))
}

fn is_same(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

fn credential<'a>(request: &'a Parts, scheme: &str) -> Option<&'a str> {
    let (given, credential) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| credential.trim())
}

/// `cfs-cli` sends its key with only some requests, but a password in its address with all of them.
fn basic_password(request: &Parts) -> Option<String> {
    let pair =
        String::from_utf8(BASE64_STANDARD.decode(credential(request, "basic")?).ok()?).ok()?;
    Some(pair.split_once(':')?.1.to_owned())
}

impl Access {
    /// `pattern` is the path as the router matched it.
    pub(super) async fn check(
        &self,
        request: &Parts,
        parameters: &Parameters,
        pattern: &str,
        node: Option<&Node>,
        deadline: Option<Deadline>,
    ) -> Verdict {
        let is_token = |given: &str| self.tokens.borrow().iter().any(|token| is_same(given, token));
        let bearer = credential(request, "bearer");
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
        if self.tokens.borrow().is_empty()
            || parameters.text(TOKEN_PARAMETER).is_some_and(is_token)
            || basic_password(request).is_some_and(|password| is_token(&password))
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
    let (Ok(access_key), Ok(secret_key)) = (access_key.parse(), secret_key.parse()) else {
        return refuse(UNKNOWN_KEYS);
    };
    let claim = Claim { access_key, secret_key, volume: volume.parse().ok() };
    let deadline = deadline.unwrap_or_else(admin::deadline);
    let volume = claim.check(node, Permission::Read, deadline).await?;
    Ok(Some(Admitted { claim, volume }))
}

impl Admitted {
    /// Checks the keys again, once the request has come whole and it is known what it needs.
    pub(super) async fn require(
        &self,
        node: &Node,
        needed: Permission,
        deadline: Deadline,
    ) -> Result<(), ApiError> {
        match self.claim.check(node, needed, deadline).await? {
            volume if volume == self.volume => Ok(()),
            _ => Err(RouteError::NoVolume.into()),
        }
    }
}

impl Claim {
    async fn check(
        &self,
        node: &Node,
        needed: Permission,
        deadline: Deadline,
    ) -> Result<VolumeId, ApiError> {
        let refusal = match self.judge(&node.metadata.view(), needed) {
            Err(refusal) => refusal,
            allowed => return allowed,
        };
        // The user, the volume or the grant may have been made a moment ago, through another node.
        let view = Box::pin(node.metadata.current_view(deadline)).await;
        view.map_or(Err(refusal), |view| self.judge(&view, needed))
    }

    fn judge(&self, view: &View, needed: Permission) -> Result<VolumeId, ApiError> {
        let user = view.user_with(&self.access_key).map(|user| &user.profile);
        let Some(user) =
            user.filter(|user| is_same(self.secret_key.as_str(), user.secret_key.as_str()))
        else {
            return refuse(UNKNOWN_KEYS);
        };
        let volume = self.volume.as_ref().and_then(|name| view.volumes.get(name));
        match volume.and_then(|volume| Some((volume.id, view.permission(&user.id, volume)?))) {
            Some((volume, permission)) if permission >= needed => Ok(volume),
            Some(_) => refuse("the user may only read this volume"),
            None => refuse("the user owns no volume of that name, and has no grant on one"),
        }
    }
}
