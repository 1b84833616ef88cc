//! Every part of a request is obeyed or refused.

use serde_json::json;

use crate::harness::{Client, Cluster, OWNER_KEY, Reply, assert_says};

const FORM: (&str, &str) = ("Content-Type", "application/x-www-form-urlencoded");
const KEY: &str = "/v1/volumes/vol/keys/k";

/// Checks for a refusal, in an admin route's envelope or as a data route's error.
#[track_caller]
fn assert_refused(reply: &Reply, cause: &str) {
    match reply.json() {
        envelope if envelope["code"] == 2 => assert_says(envelope["msg"].as_str().unwrap(), cause),
        _ => reply.assert_error(400, "bad_request", cause),
    }
}

/// The method and a path of each route, including those that the API's description leaves out.
fn routes(node: &Client) -> Vec<(String, String)> {
    let paths = node.get("/openapi.json").json()["paths"].take();
    let described = paths.as_object().unwrap().iter().flat_map(|(path, methods)| {
        let methods = methods.as_object().unwrap().keys();
        methods.map(|method| (method.to_uppercase(), path.replace(['{', '}'], "")))
    });
    let others = [
        ("GET", "/"),
        ("GET", "/status/map"),
        ("GET", "/status/partition"),
        ("POST", "/admin/backup"),
    ];
    described.chain(others.map(|(method, path)| (method.to_owned(), path.to_owned()))).collect()
}

#[test]
fn every_route_refuses_an_unknown_parameter_a_header_that_it_would_not_obey_and_an_encoded_body() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    for (method, path) in routes(&node) {
        for query in ["prefx=a", "prefx=", "prefx"] {
            let reply = node.send(&method, &format!("{path}?{query}"), &[], &[]);
            assert_refused(&reply, "parameter prefx: the route ");
        }
        for header in [
            ("Range", "bytes=0-1"),
            ("Content-Range", "bytes 0-1/9"),
            ("If-Unmodified-Since", "Thu, 01 Jan 2026 00:00:00 GMT"),
            ("Content-MD5", "1B2M2Y8AsgTpgAmY7PhCfg=="),
            ("X-HTTP-Method-Override", "GET"),
        ] {
            assert_refused(&node.send(&method, &path, &[header], &[]), header.0);
        }
        for (header, is_obeyed) in [
            (("If-Match", "*"), path.contains("/keys/")),
            (("If-None-Match", "*"), path.contains("/keys/")),
            (("Idempotency-Key", "once"), path.starts_with("/v1/")),
        ] {
            if !is_obeyed {
                assert_refused(&node.send(&method, &path, &[header], &[]), header.0);
            }
        }
        let encoded = node.send(&method, &path, &[("Content-Encoding", "gzip")], &[]);
        encoded.assert_error(415, "bad_encoding", "Content-Encoding");
    }
}

#[test]
fn a_data_request_that_would_be_misread_changes_nothing() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.write("vol", "k", "kept");
    let delete = r#"{"ops": [{"op": "delete", "key": "k"}]}"#;
    for (method, rest, body, cause) in [
        ("PUT", "keys/k?if_version=999", "new", "if_version"),
        ("PUT", "keys/k?timeout_ms=900&timeout_ms=901", "new", "given twice"),
        ("DELETE", "keys/k?prefix=k", "", "prefix"),
        ("POST", "batch?atomic=true", delete, "atomic"),
        ("GET", "keys?reverse", "", "needs `=`"),
        ("GET", "keys?prefix=%FF", "", "UTF-8"),
        ("GET", "locks/l?owner=ann", "", "owner"),
        ("POST", "sequences/ids", "count=5", "takes no body"),
    ] {
        let reply = node.send(method, &format!("/v1/volumes/vol/{rest}"), &[FORM], body.as_bytes());
        reply.assert_error(400, "bad_request", cause);
    }
    let conditions = [("If-Match", "*"), ("If-Match", "\"999\"")];
    node.send("PUT", KEY, &conditions, b"new").assert_error(400, "bad_request", "more than once");
    assert_eq!(node.read("vol", "k").unwrap(), "kept");

    // A form's content type is curl's default, and does not make a value a form.
    let path = format!("{KEY}?timeout_ms=50000&timeout_ms=50000&consistency=stale");
    assert_eq!(node.send("PUT", &path, &[FORM], b"a=1&b=%FF").status, 200);
    assert_eq!(node.read("vol", "k").unwrap(), "a=1&b=%FF");
}

#[test]
fn a_read_whose_version_the_client_has_gets_304() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let get = |tags| node.send("GET", KEY, &[("If-None-Match", tags)], &[]);
    assert_eq!(node.write("vol", "k", "value"), 1);
    for tags in ["\"1\"", "\"7\", W/\"1\"", "*"] {
        let reply = get(tags);
        assert_eq!((reply.status, reply.version(), reply.text().as_str()), (304, 1, ""));
    }
    assert_eq!(get("\"7\"").text(), "value");
    get("yesterday").assert_error(400, "bad_request", "If-None-Match");
    node.key("DELETE", "vol", "k", &[]);
    get("*").assert_error(404, "no_key", "");
}

#[test]
fn an_admin_route_reads_a_form_as_it_does_the_query() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    let form = b"owner=me&capacity=1&dpCount=7&description=a+b\n";
    assert_eq!(node.send("POST", "/admin/createVol?name=vol", &[FORM], form).json()["code"], 0);

    let delete = format!("/vol/delete?name=vol&authKey={OWNER_KEY}");
    for (kind, body, cause) in [
        (FORM.1, "delete=false", "cannot be undone"),
        (FORM.1, "name=other", "given twice"),
        (FORM.1, "dryRun=true", "parameter dryRun"),
        (FORM.1, &"name=vol&".repeat(300), "256 parameters"),
        ("application/json", r#"{"delete": false}"#, "must be a form"),
    ] {
        assert_refused(
            &node.send("POST", &delete, &[("Content-Type", kind)], body.as_bytes()),
            cause,
        );
    }
    let volume = node.admin("/admin/getVol?name=vol");
    assert_eq!(json!([volume["DpCnt"], volume["Description"]]), json!([7, "a b"]));
}

#[test]
fn a_parameter_of_cubefs_that_would_narrow_a_request_is_refused() {
    let cluster = Cluster::start_in_zones(2, &["east", "west"], &[]);
    let (node, second) = (cluster.node(1), cluster.address(2));
    let create =
        |more: &str| format!("/admin/createVol?name=vol&owner=me&capacity=1&replicaNum=1&{more}");
    for (path, name) in [
        (format!("/dataNode/decommission?addr={second}&count=1"), "count"),
        (format!("/dataPartition/decommission?id=2&addr={second}&dstNodeSet=4"), "dstNodeSet"),
        (format!("/dataNode/add?addr={second}&zoneName=east"), "zoneName"),
        (format!("/master/changeleader?addr={second}"), "addr"),
        (create("zoneName=east"), "zoneName"),
        (create("deleteLockTime=24"), "deleteLockTime"),
        (create("authenticate=true"), "authenticate"),
    ] {
        node.assert_refuses(&path, 2, &format!("parameter {name}: "));
    }
    assert_eq!(node.admin("/dataNode/get?id=2")["ToBeOffline"], false);
    node.admin(&create("zoneName=west,east&deleteLockTime=0&crossZone=true"));
}
