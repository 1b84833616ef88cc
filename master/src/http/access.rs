//! Decides who may use which route, from the credentials in a request.
//!
//! An operator's token opens every route. A user's keys open the data routes of the volumes that
//! the user owns or has a grant on. If the node has no token, a request without a user's keys
//! counts as an operator's.

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};
use raftstore_api::users::Permission;
use raftstore_api::{ErrorKind, cluster, nodes, partitions, raft, rate_limits, volumes};
use tokio::sync::watch;

use super::catalogue::Route;
use super::gate::RequestContext;
use super::{ApiError, page};
use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::service::access::{Credentials, is_same_secret};
use crate::service::keys::RouteError;
use crate::state::metadata::VolumeId;

/// The routes that `--public-reads` opens to anyone. None of them changes anything, or shows a key,
/// a value or a user's secret.
#[rustfmt::skip]
pub(super) const PUBLIC_VIEWS: &[&str] = &[
    cluster::STATUS.path, cluster::GET.path, cluster::CALLER.path, cluster::STATISTICS.path,
    cluster::ZONES.path, cluster::TOPOLOGY.path,
    nodes::LIST.path, nodes::GET.path, nodes::SETTINGS.path,
    volumes::GET.path, volumes::LIST.path, volumes::PARTITIONS.path, volumes::STATISTICS.path,
    volumes::META_PARTITIONS.path,
    partitions::GET.path, partitions::DIAGNOSE.path, partitions::DISCARDED.path,
    partitions::GET_META.path,
    raft::STATUS.path, rate_limits::NAMES.path, rate_limits::LIST.path,
    "/metrics", "/openapi.json",
];

/// The query parameter in which CubeFS's clients send a token.
pub(super) const TOKEN_PARAMETER: &str = "clientIDKey";

/// The node's settings for authenticating requests.
#[derive(Clone)]
pub(crate) struct Access {
    /// The operator tokens from `--token-file`, which change when the file does.
    pub(crate) tokens: watch::Receiver<Vec<String>>,
    /// Whether [`PUBLIC_VIEWS`] and the status page's data need no token.
    pub(crate) public_reads: bool,
}

/// A user whose keys the gate has accepted, and the volume that they were accepted for.
#[derive(Clone)]
pub(super) struct AuthenticatedUser {
    credentials: Credentials,
    /// The volume is held by id, so the request cannot reach a later volume of the same name.
    pub(super) volume: VolumeId,
}

/// The credentials of a request that lasts, which may be withdrawn meanwhile.
#[derive(Clone)]
pub(super) enum Pass {
    User(AuthenticatedUser),
    /// The node's tokens, and the one that the request has shown.
    Operator(watch::Receiver<Vec<String>>, Option<String>),
}

impl Pass {
    /// Whether the credentials still give this permission, as far as this node knows.
    pub(super) fn allows(&self, metadata: &Metadata, needed: Permission) -> bool {
        match self {
            Self::User(user) => {
                user.credentials.judge(&metadata.view(), needed).is_ok_and(|id| id == user.volume)
            }
            Self::Operator(tokens, shown) => {
                let tokens = tokens.borrow();
                tokens.is_empty() || shown.as_ref().is_some_and(|shown| tokens.contains(shown))
            }
        }
    }
}

fn refuse<T>(reason: &str) -> Result<T, ApiError> {
    Err(ApiError::new(ErrorKind::Unauthorized, reason))
}

/// Returns the credential in the `Authorization` header, if the header uses this scheme.
fn credential<'a>(request: &'a Parts, scheme: &str) -> Option<&'a str> {
    let (given, credential) = request.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| credential.trim())
}

/// Returns the password of HTTP basic authentication, which may be a token. `cfs-cli` needs this:
/// it sends its key with only some requests, but a password in its address with all of them.
fn basic_password(request: &Parts) -> Option<String> {
    let pair =
        String::from_utf8(BASE64_STANDARD.decode(credential(request, "basic")?).ok()?).ok()?;
    Some(pair.split_once(':')?.1.to_owned())
}

impl Access {
    /// The pass of a request that [`check`](Self::check) has let in.
    pub(super) fn pass(
        &self,
        request: &Parts,
        RequestContext { parameters, user, .. }: &RequestContext,
    ) -> Pass {
        user.clone().map_or_else(
            || {
                let shown = [credential(request, "bearer"), parameters.text(TOKEN_PARAMETER)];
                let mut shown =
                    shown.into_iter().flatten().map(str::to_owned).chain(basic_password(request));
                Pass::Operator(self.tokens.clone(), shown.find(|it| self.is_token(it)))
            },
            Pass::User,
        )
    }

    fn is_token(&self, given: &str) -> bool {
        self.tokens.borrow().iter().any(|token| is_same_secret(given, token))
    }

    /// Authenticates a request. Returns the user, or `None` if the request is let in without one,
    /// as an operator's is. `pattern` is the path as the router matched it.
    ///
    /// A user is checked here only for the right to read. See [`AuthenticatedUser::require`].
    pub(super) async fn check(
        &self,
        request: &Parts,
        pattern: &str,
        RequestContext { parameters, deadline, .. }: &RequestContext,
        metadata: Option<&Metadata>,
    ) -> Result<Option<AuthenticatedUser>, ApiError> {
        let is_token = |given: &str| self.is_token(given);
        let bearer = credential(request, "bearer");
        if bearer.is_some_and(is_token) {
            return Ok(None);
        }
        if let Some((access_key, secret_key)) = bearer.and_then(|bearer| bearer.split_once(':')) {
            let path = request.uri.path().strip_prefix("/v1/volumes/");
            let Some(volume) = path.and_then(|rest| rest.split('/').next()) else {
                return refuse("a user's keys open only the data routes of that user's volumes");
            };
            // A node that is in no cluster cannot check the keys. It is safe to let the request by,
            // since such a node serves no data route, and its refusal says why.
            let Some(metadata) = metadata else { return Ok(None) };
            let credentials = Credentials::parse(access_key, secret_key, volume)?;
            let deadline = deadline.unwrap_or_else(Deadline::standard);
            let volume = credentials.check(metadata, Permission::Read, deadline).await?;
            return Ok(Some(AuthenticatedUser { credentials, volume }));
        }
        let is_public = || {
            page::is_view(pattern)
                || (PUBLIC_VIEWS.contains(&pattern)
                    && Route::serving(&request.method, pattern).is_some())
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

impl AuthenticatedUser {
    /// Checks the keys again, for the permission that the request has turned out to need once its
    /// body has arrived. It also fails if the volume's name has passed to another volume meanwhile.
    pub(super) async fn require(
        &self,
        metadata: &Metadata,
        needed: Permission,
        deadline: Deadline,
    ) -> Result<(), ApiError> {
        match self.credentials.check(metadata, needed, deadline).await? {
            volume if volume == self.volume => Ok(()),
            _ => Err(RouteError::NoVolume.into()),
        }
    }
}
