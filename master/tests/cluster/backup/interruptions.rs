//! These tests make something happen between the many requests of a backup or a restore.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};

use itertools::Itertools;
use serde_json::json;

use super::{relay, scratch};
use crate::data::{Volume, put};
use crate::harness::{Client, Cluster, Process, assert_says, command, wait_until};

const MIB: usize = 1 << 20;

/// Makes a volume of one partition, with so many values of 1 MiB.
fn bulky(node: &Client, name: &str, settings: &str, values: u8) -> Volume {
    let volume = Volume::create(node, name, &format!("dpCount=1&{settings}"));
    (0..values).for_each(|key| _ = node.write(name, &format!("m{key}"), vec![key; MIB]));
    volume
}

#[track_caller]
fn assert_bulky(node: &Client, name: &str, values: u8) {
    for key in 0..values {
        assert!(node.key("GET", name, &format!("m{key}"), &[]).body == vec![key; MIB], "m{key}");
    }
}

/// Writes a generation, in one atomic batch, to keys that sort before and after the large values.
/// The batch also deletes one key and creates another.
fn advance(volume: &Volume, generation: u64) {
    let (value, gone) = (generation.to_string(), format!("z{}", generation - 1));
    let delete = json!({ "op": "delete", "key": gone });
    let ops = [put("a", &value), put("y", &value), put(&format!("z{value}"), ""), delete];
    let (batch, once) = (json!({ "atomic": true, "ops": ops }), [("Idempotency-Key", &*value)]);
    wait_until("a write", || {
        volume.send("POST", "batch", &once, batch.to_string().as_bytes()).status == 200
    });
}

#[test]
fn a_partition_is_taken_at_one_instant_through_writes_and_the_death_of_its_leader() {
    for engine in ["disk", "memory"] {
        let (mut cluster, (_folder, file)) = (Cluster::start(4), scratch());
        let volume = bulky(&cluster.node(1), "vol", &format!("engine={engine}"), 12);
        let hosts = cluster.node(1).partitions("vol").remove(0).hosts;
        let outsider = cluster.nodes().into_iter().find(|it| !hosts.contains(&it.address)).unwrap();
        let (volume, generation) = (volume.through(&outsider), AtomicU64::new(0));
        let now = || generation.load(Ordering::SeqCst);

        let mut at_requests = Vec::new();
        let (code, said) = std::thread::scope(|scope| {
            let (_running, stopped) = std::sync::mpsc::channel::<()>();
            let (volume, generation) = (&volume, &generation);
            scope.spawn(move || {
                while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                    advance(volume, generation.load(Ordering::SeqCst) + 1);
                    generation.fetch_add(1, Ordering::SeqCst);
                }
            });
            relay::run(&outsider.address, &format!("backup --out {file}"), |request, _| {
                // The volume has been captured, and its first chunks have been read.
                if request == 3 {
                    cluster.kill([cluster.leader_of("vol")]);
                }
                let target = now() + 3;
                wait_until("more writes", || now() >= target);
                at_requests.push(now());
                true
            })
        });
        assert_eq!(code, Some(0), "{said}");
        assert_says(&said, "15 keys");

        let target = Cluster::start(1);
        let node = target.node(1);
        command(&node.address, &format!("restore --from {file}")).text();
        let taken = node.read("vol", "a").unwrap();
        assert_eq!(node.read("vol", "y").unwrap(), taken);
        assert_eq!(node.read("vol", &format!("z{taken}")).unwrap(), "");
        // The new leader has the export too, so the backup shows the instant of its second request.
        assert!((at_requests[1]..at_requests[2]).contains(&taken.parse().unwrap()));
        assert_bulky(&node, "vol", 12);
    }
}

#[test]
fn a_volume_is_taken_again_from_its_start_if_its_node_restarts() {
    let (mut cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    bulky(&node, "vol", "", 6);
    let (code, said) = relay::run(&node.address, &format!("backup --out {file}"), |request, _| {
        if request == 3 {
            node.write("vol", "later", "");
            cluster.stop(1);
            cluster.restart([1]);
        }
        true
    });
    assert_eq!(code, Some(0), "{said}");
    let checked = command(&node.address, &format!("restore --check --from {file}")).text();
    assert_says(&checked, "1 volumes, 7 keys");
}

#[test]
fn files_that_are_being_renamed_across_partitions_are_all_in_the_backup() {
    const FILES: usize = 64;
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    let volume = Volume::create(&node, "vol", "dpCount=16");
    let name = |file: usize, generation: usize| format!("{file}/{generation}");
    // Each of these fills an answer, so that the partitions are read in several requests.
    (0..8).for_each(|key| _ = node.write("vol", &format!("m{key}"), vec![0; 4 * MIB]));
    volume.fill((0..FILES).map(|file| put(&name(file, 0), "")));
    let (code, said) = relay::run(&node.address, &format!("backup --out {file}"), |request, _| {
        volume.fill((0..FILES).map(|file| put(&name(file, request + 1), "")));
        volume.fill((0..FILES).map(|file| json!({ "op": "delete", "key": name(file, request) })));
        true
    });
    assert_eq!(code, Some(0), "{said}");
    command(&node.address, &format!("restore --from {file} --volume vol --as copy")).text();
    let keys = Volume::named(&node, "copy").items("end=m").into_iter().map(|item| item.key);
    assert_eq!(keys.collect_vec(), (0..FILES).map(|file| name(file, 2)).sorted().collect_vec());
}

#[test]
fn a_volume_that_splits_during_its_backup_is_taken_as_it_was_and_merges_only_afterwards() {
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    bulky(&node, "vol", "layout=range", 12);
    command(&node.address, "partition split 2 --at m5").text();
    let (code, said) = relay::run(&node.address, &format!("backup --out {file}"), |request, _| {
        if request == 2 {
            command(&node.address, "partition merge 2").assert_fails(1, "a backup was reading");
            command(&node.address, "partition split 3 --at m7").text();
            node.write("vol", "m8", "later");
        }
        true
    });
    assert_eq!(code, Some(0), "{said}");
    command(&node.address, &format!("restore --from {file} --volume vol --as copy")).text();
    assert_bulky(&node, "copy", 12);
    assert_eq!(["copy", "vol"].map(|name| node.partitions(name).len()), [2, 3]);
}

#[test]
fn a_failed_backup_leaves_the_old_file_and_a_volume_deleted_meanwhile_is_left_out() {
    let (cluster, (folder, file)) = (Cluster::start(1), scratch());
    let (node, backup) = (cluster.node(1), format!("backup --out {file}"));
    bulky(&node, "doomed", "", 6);
    bulky(&node, "kept", "", 1);
    fs::write(&file, "the old one").unwrap();
    let (code, said) = relay::run(&node.address, &format!("{backup} --timeout 2s"), |at, _| at < 2);
    assert_eq!(code, Some(1), "{said}");
    assert_says(&said, "no backup was written");
    assert_eq!(fs::read(&file).unwrap(), b"the old one");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    let (code, said) = relay::run(&node.address, &backup, |request, _| {
        if request == 3 {
            node.delete_volume("doomed");
        }
        true
    });
    assert_eq!(code, Some(0), "{said}");
    assert_says(&said, "volume doomed is left out");
    let checked = command(&node.address, &format!("restore --check --from {file}")).text();
    assert_says(&checked, "1 volumes, 1 keys");
}

#[test]
fn an_interrupted_restore_serves_nothing_until_the_same_command_finishes_it() {
    let (mut cluster, (_folder, file)) = (Cluster::start(3), scratch());
    let (node, names) = (cluster.node(1), ["one", "two"]);
    bulky(&node, "one", "", 1);
    bulky(&node, "two", "engine=memory", 4);
    for name in [&file, &format!("{file}-other")] {
        command(&node.address, &format!("backup --out {name}")).text();
    }
    names.into_iter().for_each(|name| node.delete_volume(name));

    // The seven requests that get through are for the catalog, two creations, the users, all of the
    // first volume, and some of the second.
    let restore = format!("restore --from {file}");
    let (code, said) =
        relay::run(&node.address, &format!("{restore} --timeout 3s"), |at, _| at < 7);
    assert_eq!(code, Some(3), "{said}");
    assert_says(&said, "run the same command again");
    cluster.kill(1..=3);
    cluster.restart(1..=3);
    for (node, name) in cluster.nodes().iter().cartesian_product(names) {
        for (method, rest) in
            [("GET", "keys/m0?consistency=stale"), ("GET", "keys"), ("POST", "sequences/ids")]
        {
            let reply = node.send(method, &format!("/v1/volumes/{name}/{rest}"), &[], &[]);
            reply.assert_error(503, "restoring", "being restored");
        }
    }
    let node = cluster.node(2);
    let run = |words: &str| command(&node.address, words);
    assert_says(&run("cluster status").stdout, "volume two is being restored");
    assert_says(&run(&format!("backup --out {file}-now")).text(), "volume two is left out");
    run(&format!("{restore}-other")).assert_fails(1, "half restored from another backup");
    let raised = run(&format!("{restore} --past {}", 200_u64 << 45));
    assert_says(&raised.stderr, "begun with a lower --past");

    node.delete_volume("one");
    cluster.kill([3]);
    run(&restore).text();
    assert_bulky(&node, "one", 1);
    assert_bulky(&node, "two", 4);
}

#[test]
fn neither_command_holds_a_partition_in_memory() {
    const VALUES: u8 = 128;
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    bulky(&node, "vol", "engine=memory", VALUES);
    let assert_is_lean = |words: String| {
        let mut peaks = Vec::new();
        let (code, said) = relay::run(&node.address, &words, |_, command: &Process| {
            peaks.push(command.peak_resident_bytes());
            true
        });
        assert_eq!(code, Some(0), "{said}");
        println!("{words}: a peak of {} MiB", peaks.last().unwrap() >> 20);
        assert!(*peaks.last().unwrap() < u64::from(VALUES) << 20, "{peaks:?}");
    };
    assert_is_lean(format!("backup --out {file}"));
    node.delete_volume("vol");
    assert_is_lean(format!("restore --from {file}"));
    assert_bulky(&node, "vol", VALUES);
}

#[test]
fn a_volume_is_restored_beside_its_original_and_no_other_can_finish_that() {
    let (cluster, (_folder, file)) = (Cluster::start(1), scratch());
    let node = cluster.node(1);
    bulky(&node, "one", "", 6);
    bulky(&node, "two", "", 1);
    command(&node.address, &format!("backup --out {file}")).text();
    node.write("one", "m0", "later");
    let restore = |names: &str| format!("restore --from {file} --volume {names} --as copy");
    command(&node.address, &restore("one,two")).assert_fails(1, "only one name");

    let cut_short = format!("{} --timeout 3s", restore("one"));
    let (code, said) = relay::run(&node.address, &cut_short, |at, _| at < 4);
    assert_eq!(code, Some(3), "{said}");
    command(&node.address, &restore("two")).assert_fails(1, "half restored");
    command(&node.address, &restore("one")).text();
    assert_bulky(&node, "copy", 6);
    assert_eq!(node.read("one", "m0").unwrap(), "later");
}
