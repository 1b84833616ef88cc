//! The parameters that CubeFS's clients send for features that this master lacks.
//!
//! The routes' contracts accept them, so that those clients work, but no handler reads them. Some
//! could narrow or reverse a request, or promise a protection. To ignore such a parameter would
//! mislead the caller, so it is accepted only with a value that asks for nothing.

use crate::http::parameters::BadParameter;

const VOLUME_SETTINGS: &[&str] = &["/admin/createVol", "/vol/update"];
const DRAINS: &[&str] = &["/dataNode/decommission", "/dataPartition/decommission"];

/// The parameters that may have any value. Each row has some routes, and the parameters that they
/// accept.
#[rustfmt::skip]
const HARMLESS: &[(&[&str], &[&str])] = &[
    (VOLUME_SETTINGS, &[
        "mpCount", "dpSize", "volType", "ebsBlkSize", "crossZone", "normalZonesFirst", "dpSelectorName", "dpSelectorParm",
        "followerRead", "metaFollowerRead", "maximallyRead", "directRead", "leaderRetryTimeout",
        "dpReadOnlyWhenVolFull", "autoDpMetaRepair", "ignoreTinyRecover", "forbidWriteOpOfProtoVersion0",
        "enablePosixAcl", "enablePersistAccessTime", "accessTimeValidInterval",
        "volStorageClass", "allowedStorageClass", "enableQuota", "quotaClass", "quotaOfStorageClass",
        "qosEnable", "flowRKey", "flowWKey", "iopsRKey", "iopsWKey",
        "enableTxMask", "txTimeout", "txForceReset", "txConflictRetryNum", "txConflictRetryInterval", "txOpLimit",
        "remoteCacheEnable", "remoteCachePath", "remoteCacheAutoPrepare", "remoteCacheTTL", "remoteCacheReadTimeout",
        "remoteCacheMaxFileSizeGB", "remoteCacheOnlyForNotSSD", "remoteCacheMultiRead", "remoteCacheSameZoneTimeout",
        "remoteCacheSameRegionTimeout", "flashNodeTimeoutCount",
    ]),
    (&["/vol/delete"], &["forceDelVol"]),
    (&["/admin/getVol"], &["init"]),
    (&["/client/vol"], &["Token"]),
    (&["/client/volStat"], &["version", "clientVer", "host", "role", "countByMeta", "enableBcacheNotSSD", "enableRemoteCache"]),
    (&["/admin/getCluster"], &["volStorageClass"]),
    (&["/dataNode/add"], &["heartbeatPort", "replicaPort", "mediaType"]),
    (DRAINS, &["raftForceDel", "weight"]),
    (&["/dataPartition/decommission"], &["decommissionType"]),
    (&["/dataPartition/create"], &["mediaType", "force"]),
    (&["/dataPartition/diagnose"], &["ignoreDiscard"]),
    (&["/dataReplica/delete"], &["raftForceDel", "force"]),
    (&["/user/akInfo"], &["ip"]),
];

/// The parameters that may have only certain values. Each row has some routes, a parameter, the
/// values that are accepted, and the reason why no other is.
#[rustfmt::skip]
const RESTRICTED: &[(&[&str], &str, &[&str], &str)] = &[
    (&["/vol/delete"], "delete", &["true"], "a deletion cannot be undone"),
    (&["/dataNode/decommission"], "count", &["0"], "a node is drained whole; /dataPartition/decommission moves one replica"),
    (&["/dataPartition/decommission"], "dstNodeSet", &["0", "1"], "there is no other node set; toAddr chooses a node"),
    (&["/dataNode/add"], "id", &["0"], "neither a node set nor a node's id can be chosen here"),
    (VOLUME_SETTINGS, "domainId", &["0"], "there are no fault domains other than zones"),
    (VOLUME_SETTINGS, "deleteLockTime", &["0"], "nothing is locked against deletion"),
    (VOLUME_SETTINGS, "trashInterval", &["0"], "what is deleted is not kept"),
    (&["/vol/update"], "interval", &["0"], "what is deleted is not kept"),
    (VOLUME_SETTINGS, "authenticate", &["false"], "only the nodes' --token-file makes clients authenticate"),
];

/// A parameter that a route accepts and does not read.
pub(in crate::http) struct Unused {
    pub(in crate::http) name: &'static str,
    /// The only values that the parameter may have, and the reason. `None` allows any value.
    restriction: Option<(&'static [&'static str], &'static str)>,
}

impl Unused {
    /// Lists the unused parameters of the route at `path`.
    pub(in crate::http) fn of(path: &str) -> Vec<Self> {
        let harmless = HARMLESS.iter().filter(|(paths, _)| paths.contains(&path));
        let harmless =
            harmless.flat_map(|(_, names)| *names).map(|name| Self { name, restriction: None });
        let restricted = RESTRICTED.iter().filter(|(paths, ..)| paths.contains(&path));
        let restricted = restricted
            .map(|&(_, name, values, why)| Self { name, restriction: Some((values, why)) });
        harmless.chain(restricted).collect()
    }

    pub(in crate::http) fn check(&self, value: &str) -> Result<(), BadParameter> {
        match self.restriction {
            Some((values, why)) if !values.contains(&value) => {
                let problem = format!("it must be {}, since {why}", values.join(" or "));
                Err(BadParameter::new(self.name, problem))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::http::catalogue::ROUTES;

    #[test]
    fn the_manual_lists_each_unused_parameter_beside_its_route() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operating/http-api.md");
        let page = fs::read_to_string(page).unwrap();
        let harmless = HARMLESS.iter().map(|&(paths, names)| (paths, names.to_vec()));
        for (paths, names) in harmless.chain(RESTRICTED.iter().map(|it| (it.0, vec![it.1]))) {
            for (path, name) in itertools::iproduct!(paths, names) {
                assert!(ROUTES.iter().any(|route| route.path == *path), "there is no {path}");
                let names_both =
                    |row: &str| [*path, name].iter().all(|it| row.contains(&format!("`{it}`")));
                assert!(page.lines().any(names_both), "{name} of {path}");
            }
        }
    }
}
