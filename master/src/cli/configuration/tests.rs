//! Tests how flags, variables and files combine, and that the manual agrees with the flags.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::*;

const REQUIRED: &str = "--id 1 --listen h:1 --data-dir d";

/// Loads the options of `master serve`. `variables` are `NAME=value` words, and `file` is a name
/// and its text.
fn serve(flags: &str, variables: &str, file: Option<(&str, &str)>) -> Result<ServeOptions, String> {
    let folder = tempfile::tempdir().unwrap();
    let words = ["master", "serve"].into_iter().chain(flags.split_whitespace());
    let mut arguments: Vec<OsString> = words.map(OsString::from).collect();
    if let Some((name, text)) = file {
        fs::write(folder.path().join(name), text).unwrap();
        arguments.extend(["-c".into(), folder.path().join(name).into()]);
    }
    let variables = variables.split_whitespace().map(|word| word.split_once('=').unwrap());
    match load(
        arguments,
        variables.map(|(name, value)| (name.into(), value.into())),
        &mut Vec::new(),
    ) {
        Ok(Command::Serve(options)) => Ok(*options),
        Ok(other) => panic!("{other:?}"),
        Err(error) => Err(error.to_string()),
    }
}

fn json(text: &str) -> Option<(&str, &str)> {
    Some(("m.json", text))
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = r#"{"id": 1, "listen": "f:1", "data-dir": "f", "zone": "f", "insecure": true}"#;
    let variables = "MASTER_ID=2 MASTER_LISTEN=v:2 MASTER_INSECURE=false MASTER_ZONE=";
    let options = serve("--id 3", variables, json(file)).unwrap();
    assert_eq!((options.id, &*options.listen, &*options.data_dir), (3, "v:2", Path::new("f")));
    assert_eq!((options.zone.to_string(), options.insecure), ("f".to_owned(), false));
    assert!(serve("", "", json(file)).unwrap().insecure);
}

#[test]
fn a_stronger_source_also_overrides_a_setting_that_conflicts_with_its_own() {
    let options = serve(REQUIRED, "MASTER_JOIN=a:1,b:2", json(r#"{"peers": "1:h:1"}"#)).unwrap();
    assert_eq!((options.join.len(), options.peers), (2, None));
    let options = serve(&format!("{REQUIRED} --peers 1:h:1"), "MASTER_JOIN=a:1", None).unwrap();
    assert!(options.join.is_empty());
    let both = serve(REQUIRED, "MASTER_JOIN=a:1 MASTER_PEERS=1:h:1", None).unwrap_err();
    assert!(both.contains("cannot be used with"), "{both}");
}

#[test]
fn a_file_may_be_toml_with_a_bom_crlf_lists_and_numbers_in_quotes() {
    let file = "\u{feff}compact_after = \"2048\"\r\npeers = [\"1:h:1\", \"2:h:2\"]\r\n";
    let options = serve(REQUIRED, "", Some(("m.TOML", file))).unwrap();
    assert_eq!((options.compact_after.as_u64(), options.peers.unwrap().nodes().len()), (2048, 2));
    let options = serve(REQUIRED, "", json("\u{feff}{\"zone\": 7,\r\n\"join\": null}")).unwrap();
    assert_eq!(options.zone.to_string(), "7");
}

#[test]
fn a_mistake_is_named_with_where_it_was_made() {
    let oversized = format!("{{}}{}", " ".repeat(64 << 10));
    for (variables, file, expected) in [
        ("MASTER_ZOEN=a", None, &["MASTER_ZOEN is not a setting (the nearest is --zone)"][..]),
        ("MASTER_PORT=17010", None, &["MASTER_PORT is not a setting"]),
        ("MASTER_HEARTBEAT=fast", None, &["MASTER_HEARTBEAT: invalid value 'fast'"]),
        ("MASTER_INSECURE=maybe", None, &["MASTER_INSECURE: \"maybe\" is neither true nor"]),
        ("MASTER_CONFIG=absent.json", None, &["absent.json: No such file"]),
        (
            "",
            json(r#"{"heart_beat": 1}"#),
            &["\"heart_beat\" in", "m.json is not a", "--heartbeat"],
        ),
        ("", json(r#"{"compact_after": 1}"#), &["\"compact_after\" in", "1 B is not from 1.0 KiB"]),
        ("", json(r#"{"zone": {"a": 1}}"#), &["m.json: the key \"zone\" must hold text"]),
        ("", json(r#"{"config": "m.json"}"#), &["cannot name another file"]),
        ("", json(r#"{"zone": "a",}"#), &["m.json: it is not a table", "line 1 column 14"]),
        ("", json(&oversized), &["m.json: it is over 65536 bytes"]),
        ("", json(r#"{"role": "datanode"}"#), &["only a master's config is read"]),
        ("", json(r#"{"role": "master", "listen": "17010"}"#), &["it needs the key \"ip\""]),
        ("", json(r#"{"role": "master", "tickInterval": "x"}"#), &["\"tickInterval\" is \"x\""]),
    ] {
        let error = serve(REQUIRED, variables, file).unwrap_err();
        assert!(expected.iter().all(|part| error.contains(part)), "{expected:?}: {error}");
    }
}

#[test]
fn variables_of_kubernetes_and_of_the_client_commands_do_not_stop_a_start() {
    let variables = "MASTER_SERVICE_HOST=10.0.0.1 MASTER_SERVICE_PORT=17010 MASTER_ADDR=h:1 \
        MASTER_LOCK_TOKEN=7 MASTER_SERVICE_PORT_HTTP=17010 MASTER_PORT=tcp://10.0.0.1:17010 MASTER_PORT_17010_TCP=x \
        MASTER_PORT_17010_UDP_ADDR=10.0.0.1 MASTER_PEERS_SERVICE_HOST=10.0.0.2 MASTERY=1 MASTER_ZONE=a";
    assert_eq!(serve(REQUIRED, variables, None).unwrap().zone.to_string(), "a");
}

#[test]
fn a_cubefs_config_is_translated() {
    let file = r#"{"role": "master", "id": "2", "listen": "17010", "clusterName": "c", "zone": "z",
        "peers": "1:127.0.0.1:17010,2:127.0.0.2:17010", "walDir": "wal", "storeDir": "store",
        "electionTick": 6, "logLevel": "info", "unknown": {"nested": 1}}"#;
    let options = serve("", "", json(file)).unwrap();
    assert_eq!((options.id, &*options.listen, &*options.cluster_name), (2, "127.0.0.2:17010", "c"));
    assert_eq!((options.data_dir, options.store_dir), ("wal".into(), Some("store".into())));
    assert_eq!(options.heartbeat, Duration::from_millis(500));
    assert_eq!(options.election_timeout, Duration::from_secs(3));
    assert_eq!(options.zone.to_string(), "z");

    let file = r#"{"walDir": "wal", "id": 1, "ip": "::1", "listen": 17010}"#;
    assert_eq!(serve("", "", json(file)).unwrap().listen, "[::1]:17010");
}

/// Loads a CubeFS master's config that has these further keys.
fn cubefs(flags: &str, keys: &str) -> Result<ServeOptions, String> {
    let stock = r#""role": "master", "id": "1", "ip": "h", "listen": "1", "walDir": "d""#;
    serve(flags, "", json(&format!("{{{stock}, {keys}}}")))
}

#[test]
fn our_keys_are_obeyed_in_a_cubefs_config_however_they_are_spelt() {
    let keys = r#""tokenFile": "t", "TLSCert": "c", "Peers": "1:h:1,2:h:2", "authenticate": true"#;
    let options = cubefs("", keys).unwrap();
    assert_eq!((options.token_file, options.tls_cert), (Some("t".into()), Some("c".into())));
    assert_eq!(options.peers.unwrap().nodes().len(), 2);
    cubefs("--token-file t", r#""authenticate": "true""#).unwrap();
}

#[test]
fn a_key_about_security_or_membership_that_cannot_be_obeyed_is_refused() {
    for (keys, cause) in [
        (r#""authenticate": true"#, "add --token-file"),
        (r#""enableHTTPS": "true""#, "\"enableHTTPS\" seems to be about security"),
        (r#""tls": {"cert": "c"}"#, "\"tls\" seems to be about security"),
        (r#""tokn_file": "t""#, "the nearest is --token-file"),
        (r#""pers": "1:h:1""#, "the nearest is --peers"),
        (r#""peers": "1:h:1,2:h:2", "Peers": "1:h:1""#, "are the same setting"),
        (r#""peers": "1:h:1,2:h:2", "peers": "1:h:1""#, "\"peers\" is there twice"),
    ] {
        let error = cubefs("", keys).unwrap_err();
        assert!(error.contains(cause), "{keys}: {error}");
    }
}

#[test]
fn the_keys_of_cubefss_stock_configs_do_not_stop_a_start() {
    let names = "bindIp prof retainLogs logLevel logDir warnLogDir consulAddr consulMeta ipFilter \
        exporterPort metaNodeReservedMem ebsAddr ebsServicePath bStoreAddr heartbeatPort replicaPort \
        nodeSetCap missingDataPartitionInterval dataPartitionTimeOutSec numberOfDataPartitionsToLoad \
        secondsToFreeDataPartitionAfterLoad raftRecvBufSize faultDomain legacyDataMediaType \
        enableDirectDeleteVol masterServiceKey authNodeHost authNodeEnableHTTPS authNodeCertFile";
    let keys = names.split_whitespace().map(|name| format!("{name:?}: \"1\"")).join(",");
    cubefs("", &format!(r#"{keys}, "logLevel": "2", "authenticate": false, "enableHTTPS": false"#))
        .unwrap();
}

#[test]
fn an_empty_value_that_would_leave_a_node_open_or_alone_is_refused_unless_another_decides() {
    for (variables, file, origin) in [
        ("MASTER_PEERS=", None, "MASTER_PEERS is empty"),
        ("MASTER_JOIN=", None, "MASTER_JOIN is empty"),
        ("MASTER_TOKEN_FILE=", None, "MASTER_TOKEN_FILE is empty"),
        ("MASTER_CONFIG=", None, "MASTER_CONFIG is empty"),
        ("", json(r#"{"peers": ""}"#), "m.json is empty"),
        ("", json(r#"{"role": "master", "peers": ""}"#), "m.json is empty"),
        ("", Some(("m.toml", "peers = []")), "m.toml is empty"),
        ("", Some(("m.toml", "tls_cert = ''")), "m.toml is empty"),
    ] {
        let error = serve(REQUIRED, variables, file).unwrap_err();
        assert!(error.contains(origin), "{origin}: {error}");
    }
    assert_eq!(serve(REQUIRED, "MASTER_PEERS= MASTER_JOIN=a:1", None).unwrap().join.len(), 1);
    let options = serve(REQUIRED, "MASTER_TOKEN_FILE=", json(r#"{"token_file": "t"}"#)).unwrap();
    assert_eq!(options.token_file, Some("t".into()));
}

#[test]
fn the_variables_that_only_serve_reads_are_told_from_the_rest() {
    let names = ["MASTER_SECRET_FILE", "MASTER_TOKEN_FILE", "MASTER_SERVICE_HOST", "HOME"];
    assert_eq!(node_variables(names.map(|name| (name.into(), "x".into()))), names[..1]);
}

#[test]
fn a_size_may_have_a_unit() {
    let file = Some(("m.toml", r#"cache_bytes = "1GiB""#));
    let options = serve(REQUIRED, "MASTER_COMPACT_AFTER=1.5kB", file).unwrap();
    assert_eq!((options.cache_bytes.as_u64(), options.compact_after.as_u64()), (1 << 30, 1500));
    let defaults = serve(REQUIRED, "", None).unwrap();
    assert_eq!(defaults.cache_bytes.as_u64(), crate::store::DEFAULT_CACHE_BYTES as u64);
    for (size, cause) in [("1,5GiB", "not a size"), ("2TiB", "is not from 8.0 MiB to 1.0 TiB")] {
        let error = serve(&format!("{REQUIRED} --cache-bytes {size}"), "", None).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

const MANUAL: &str = include_str!("../../../../docs/operating/configuration.md");

#[test]
fn the_manual_lists_every_setting() {
    for arg in serve_command().get_arguments().filter(|arg| !arg.is_hide_set()) {
        let row = format!("\n| `--{}`", arg.get_long().unwrap());
        assert!(MANUAL.contains(&row), "{row}");
    }
}

#[test]
fn the_manuals_samples_all_describe_the_same_node() {
    let sample = |language: &str, number| {
        let block = MANUAL.split(&format!("```{language}\n")).skip(1).nth(number).unwrap();
        block.split("```").next().unwrap()
    };
    let (variables, flags) = sample("sh", 0).split_once("master serve").unwrap();
    for options in [
        serve(flags, &variables.replace('\\', ""), None),
        serve("", "", Some(("m.toml", sample("toml", 0)))),
        serve("", "", json(sample("json", 0))),
    ] {
        let options = options.unwrap();
        assert_eq!((options.id, &*options.listen), (1, "127.0.0.1:17010"));
        assert_eq!((options.data_dir, options.peers.unwrap().nodes().len()), ("one".into(), 3));
    }
}
