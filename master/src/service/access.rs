//! Checks a user's keys, and the user's right to a volume, against this node's copy of the metadata.

use raftstore_api::users::Permission;
use raftstore_api::{AccessKey, SecretKey, VolumeName};
use subtle::ConstantTimeEq;

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::state::metadata::{View, VolumeId};

/// Why a user's request is refused.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Denial {
    #[error("no user has these keys")]
    UnknownKeys,
    #[error("the user may only read this volume")]
    ReadOnly,
    #[error("the user owns no volume of that name, and has no grant on one")]
    NoGrant,
}

/// The user's keys that came with a request, and the volume that the request names.
#[derive(Clone)]
pub(crate) struct Credentials {
    access_key: AccessKey,
    secret_key: SecretKey,
    /// The volume's name, or `None` if the request's path holds no valid name.
    volume: Option<VolumeName>,
}

/// Compares two secrets in a time that does not depend on where they differ.
pub(crate) fn is_same_secret(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

impl Credentials {
    pub(crate) fn parse(access_key: &str, secret_key: &str, volume: &str) -> Result<Self, Denial> {
        let (Ok(access_key), Ok(secret_key)) = (access_key.parse(), secret_key.parse()) else {
            return Err(Denial::UnknownKeys);
        };
        Ok(Self { access_key, secret_key, volume: volume.parse().ok() })
    }

    /// Returns the id of the volume, if the user has the `needed` permission on it. The local view is
    /// enough to allow a request. A denial is checked again on the current view, if that can be had.
    pub(crate) async fn check(
        &self,
        metadata: &Metadata,
        needed: Permission,
        deadline: Deadline,
    ) -> Result<VolumeId, Denial> {
        let denial = match self.judge(&metadata.view(), needed) {
            Err(denial) => denial,
            allowed => return allowed,
        };
        // The user, the volume or the grant may have been made a moment ago through another node, and
        // not have reached the local view.
        let view = Box::pin(metadata.current_view(deadline)).await;
        view.map_or(Err(denial), |view| self.judge(&view, needed))
    }

    /// Checks by one view alone.
    pub(crate) fn judge(&self, view: &View, needed: Permission) -> Result<VolumeId, Denial> {
        let user = view.user_with(&self.access_key).map(|user| &user.profile);
        let user =
            user.filter(|user| is_same_secret(self.secret_key.as_str(), user.secret_key.as_str()));
        let user = user.ok_or(Denial::UnknownKeys)?;
        let volume = self.volume.as_ref().and_then(|name| view.volumes.get(name));
        match volume.and_then(|volume| Some((volume.id, view.permission(&user.id, volume)?))) {
            Some((volume, permission)) if permission >= needed => Ok(volume),
            Some(_) => Err(Denial::ReadOnly),
            None => Err(Denial::NoGrant),
        }
    }
}
