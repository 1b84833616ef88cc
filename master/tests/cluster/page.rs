//! These tests call the status page's routes, and drive the page itself in a browser.

use itertools::Itertools;
use raftstore_api::volumes::{self, CreateVolume, PartitionRow};
use serde_json::{Value, json};

use crate::harness::{
    Browser, Client, Cluster, Load, TOKEN, assert_says, file_with, new_volume, wait_for, wait_until,
};

const HTML: &str = r#"<img src=x onerror="document.title='run'"><b>bold</b> &amp; </script>"#;

/// Each partition's health and leader.
fn map(node: &Client) -> Vec<Value> {
    let map = node.get("/status/map").json()["map"].take();
    let cells = map["cells"].as_str().unwrap().chars();
    cells.map(|cell| map["kinds"][cell as usize - '0' as usize].clone()).collect()
}

#[test]
fn the_map_and_a_partitions_lag_come_from_the_nodes_that_have_them() {
    let mut cluster = Cluster::start(4);
    let node = cluster.node(1);
    node.create_volume("vol", 8);
    let partitions = node.partitions("vol");
    let away = partitions.iter().find(|it| !it.hosts.contains(&node.address)).unwrap().id;
    let number = |address: &str| (1..=4).find(|&id| address == cluster.address(id));
    wait_until("the map to agree with the admin routes", || {
        let kind =
            |it: &PartitionRow| json!({ "health": "healthy", "leader": number(&it.leader_addr) });
        map(&node) == node.partitions("vol").iter().map(kind).collect_vec()
    });

    let members = || node.get(&format!("/status/partition?id={away}")).json()["members"].take();
    let member = |key: &str, value: &str| {
        members().as_array().unwrap().iter().find(|member| member[key] == value).cloned()
    };
    wait_until("the members to be level", || {
        members().as_array().unwrap().iter().map(|it| &it["apply_lag"]).eq([&json!(0); 3])
    });
    let follower = wait_for("a follower", || member("role", "voter"));
    cluster.kill([follower["node"].as_u64().unwrap() as u16]);
    (0..100).for_each(|key| _ = node.write("vol", &key.to_string(), "value"));
    let behind = wait_for("the follower to be down", || member("state", "down"));
    assert!(behind["node"] == follower["node"] && behind["applied"].is_null(), "{behind}");
    assert!(behind["log_lag"].as_u64() > Some(0), "{behind}");
    wait_until("the map to show it", || {
        map(&node).iter().filter(|kind| kind["health"] == "under_replicated").count() == 6
    });

    node.get("/status/partition?id=10").assert_error(404, "no_volume", "partition 10");
    node.get("/status/partition?id=x").assert_error(400, "bad_request", "parameter id");
}

#[test]
fn with_a_token_only_the_pages_files_are_open() {
    let tokens = file_with(TOKEN);
    let mut cluster = Cluster::unstarted(2, &["--token-file", tokens.path().to_str().unwrap()]);
    cluster.launch(1);
    let closed = cluster.node(1);
    // The node serves the page even before its cluster is founded.
    assert_says(&closed.get("/").text(), "<title>Raftstore</title>");
    cluster.restart([2]);
    closed.wait_until_ready();
    for path in ["/", "/status/main.js", "/status/page.css"] {
        let reply = closed.get(path);
        assert_eq!(reply.status, 200, "{path}");
        let policy = reply.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none';") && !policy.contains("unsafe"));
    }
    for path in ["/status/map", "/status/partition?id=2", "/status/other.js"] {
        closed.get(path).assert_error(401, "unauthorized", "Bearer");
    }
    for path in ["/peer/summary", "/peer/replica"] {
        let unsigned = closed.send("POST", path, &[], b"\x01\x00\x00\x01\x01");
        unsigned.assert_error(401, "unauthorized", "token");
    }

    cluster.launch_with(3, &["--join", &cluster.address(1), "--public-reads"]);
    wait_until("all three to be counted", || {
        let traffic = cluster.node(3).get("/status/map").json()["traffic"].take();
        traffic.as_object().is_some_and(|nodes| nodes.len() == 3)
    });
}

/// The colours of the map's first 12 squares, without repeats.
fn colours(browser: &mut Browser) -> Value {
    browser.evaluate(
        "[...new Set([...Array(12).keys()].map(square => document.querySelector('#map')
            .getContext('2d').getImageData(28 * square + 5, 5, 1, 1).data.join()))]",
    )
}

#[test]
#[ignore = "needs chromium-headless-shell"]
fn a_browser_follows_the_cluster_from_health_to_its_last_node() {
    let mut cluster = Cluster::start_in_zones(3, &["east", "west", "north"], &[]);
    let (node, origin) = (cluster.node(1), format!("http://{}/", cluster.address(1)));
    let (dp_count, description) = (Some(12), Some(HTML.into()));
    node.call(volumes::CREATE, CreateVolume { dp_count, description, ..new_volume("vol", "me") });
    let mut browser = Browser::open(&origin);
    browser.wait_for("#verdict", "Healthy");
    browser.wait_for("#legend", "healthy: 12");
    browser.wait_for("#nodes", &format!("west 2 {} up", cluster.address(2)));
    assert_eq!(colours(&mut browser), json!(["42,157,120,255"]));

    browser.click("#map", 3 * 28 + 5);
    browser.wait_for("#partition-name", "Partition 5 of vol");
    browser.wait_for("#members", "leader up");
    assert_eq!(browser.text("#description"), HTML);
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b').length"), 0);

    let load = Load::start(cluster.nodes());
    wait_until("the plots to show the load", || {
        let figures = browser.text("#plots");
        !figures.is_empty() && !figures.contains('–') && !figures.contains(" 0/s")
    });
    load.finish();

    let colour_by = |what| format!("colouring.value = '{what}'; colouring.onchange()");
    browser.evaluate(&colour_by("leader"));
    browser.wait_for("#legend", "node 1: 4 node 2: 4 node 3: 4");
    assert_eq!(colours(&mut browser).as_array().unwrap().len(), 3);
    browser.evaluate(&colour_by("health"));

    cluster.kill([3]);
    browser.wait_for("#verdict", "Degraded");
    browser.wait_for("#legend", "under-replicated: 12");
    browser.wait_for("#nodes", &format!("north 3 {} down", cluster.address(3)));
    browser.wait_for("#members", "north voter down");
    assert_eq!(colours(&mut browser), json!(["233,168,32,255"]));
    browser.click("#legend button", 5);
    browser.wait_for("#partition-name", "Partition 6 of vol");

    cluster.kill([2]);
    browser.wait_for("#problems", "the metadata group has no leader");
    browser.wait_for("#legend", "no quorum: 12");
    browser.wait_for("#facts", "no leader");

    cluster.kill([1]);
    browser.wait_for("#trouble", "The node does not answer");
    cluster.restart(1..=3);
    browser.wait_for("#verdict", "Healthy");
    assert_eq!(browser.text("#trouble"), "");

    let requests = browser.requests();
    assert!(requests.len() > 10 && requests.iter().all(|url| url.starts_with(&origin)));
    assert_eq!(browser.faults(), [&Value::Null; 0]);
    let markup = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }";
    assert_eq!(browser.evaluate(markup), "TypeError");
}

#[test]
#[ignore = "needs chromium-headless-shell"]
fn a_browser_shows_a_volumes_ranges_by_size_and_load_and_follows_a_split() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    crate::data::Volume::create(&node, "vol", "layout=range&splitKeys=a");
    node.create_volume("other", 1);
    node.write("vol", "z", vec![0; 1 << 20]);
    let mut browser = Browser::open(&format!("http://{}/", cluster.address(1)));
    browser.wait_for("#legend", "healthy: 3");
    browser.evaluate("volume.value = 'vol'; volume.dispatchEvent(new Event('change'))");
    browser.wait_for("#ranges", "3 a to the end 1 MiB");

    // The load's keys all start with a digit, so the small partition is the hot one.
    let load = Load::start(cluster.nodes());
    let cells =
        "[...heat.children].map(it => [it.offsetWidth > 500, it.style.getPropertyValue('--heat')])";
    wait_until("the heat map", || {
        browser.evaluate(cells) == json!([[false, "100%"], [true, "0%"]])
    });
    node.admin("/dataPartition/split?id=3&key=m%3Cb%3E");
    browser.wait_for("#hand-overs", "Partition 3 is splitting at m<b>, into 5");
    browser.wait_for("#ranges", "5 m<b> to the end 1 MiB");
    load.finish().check(&cluster.nodes());

    browser.wait_for("#legend", "healthy: 3");
    browser.click("#map", 2 * 28 + 5);
    browser.wait_for("#partition-name", "Partition 5 of vol");
    assert_eq!(browser.evaluate("document.querySelectorAll('main b').length"), 0);
    assert_eq!(browser.faults(), [&Value::Null; 0]);
}

#[test]
#[ignore = "needs chromium-headless-shell"]
fn a_browser_is_asked_for_the_token_and_asks_nothing_while_hidden() {
    let tokens = file_with(TOKEN);
    let cluster = Cluster::start_with(1, &["--token-file", tokens.path().to_str().unwrap()]);
    let mut browser = Browser::open(&format!("http://{}/", cluster.address(1)));
    browser.wait_for("#login", "This node needs a token");
    assert_eq!(browser.text("main") + &browser.text("#refusal"), "");
    browser.enter("not-the-operators-token");
    browser.wait_for("#refusal", "refused");
    browser.enter(TOKEN);
    browser.wait_for("#legend", "There are no volumes yet");
    browser.wait_for("#warnings", "cannot bear a failure");

    // Timers fire in order, so the page's next turn has come by the end of this one.
    let while_hidden = browser.evaluate(
        "Object.defineProperty(document, 'hidden', { value: true, configurable: true });
         let asked = 0, fetchAsBefore = fetch;
         fetch = (...call) => (asked++, fetchAsBefore(...call));
         new Promise(resolve => setTimeout(() => resolve(asked), 2500))",
    );
    assert_eq!(while_hidden, 0);
    browser
        .evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))");
    wait_until("the page to ask again", || browser.evaluate("asked > 0") == true);

    browser.click("#forget", 5);
    browser.wait_for("#login", "This node needs a token");
    assert!(browser.requests().iter().all(|url| !url.contains(TOKEN)));
    assert_eq!(browser.faults(), [&Value::Null; 0]);
}
