//! Random runs in which an operator errs, among the ordinary faults.

use consensus::{MemberType, NodeId};

use super::chaos::Chaos;
use super::plan::{Plan, Step, pick};
use crate::harness::{Cluster, Coverage, Path};

/// A plan with room for an operator error: five to seven nodes, three of which found each group.
fn plan(seed: u64, left_out: &[Step]) -> Plan {
    let mut plan = Plan::new(seed);
    (plan.config.nodes, plan.config.founders) = (5 + seed % 3, 3);
    plan.steps.retain(|step| *step != Step::Delete && !left_out.contains(step));
    plan
}

/// A founder is given the wrong list, or other nodes use the group's id again, alone or naming one of
/// its founders. The oracle sees to it that the true group is not harmed.
pub(super) fn wrong_founders(seed: u64) -> Coverage {
    let mut plan = plan(seed, &[]);
    plan.config.groups = 1;
    let group = plan.config.group_ids().next().expect("there is one group");
    let mut cluster = Cluster::stopped(plan.config.clone());
    let operator_errors: [(&[u64], &[u64]); 4] =
        [(&[1], &[1]), (&[3], &[3, 2]), (&[4], &[4]), (&[4, 5], &[4, 5, 3])];
    let (impostors, founders) = pick(&mut cluster.world.random, &operator_errors);
    let founders: Vec<_> = founders.iter().copied().map(NodeId).collect();
    impostors.iter().for_each(|&node| cluster.give_wrong_founders(NodeId(node), group, &founders));
    plan.config.node_ids().for_each(|node| cluster.restart(node));
    let mut chaos = Chaos::new(cluster, &plan);
    chaos.run_steps(&plan);
    chaos.recover(&plan);
    chaos.cluster.world.coverage
}

/// A node is started on a copy of its disk from some earlier moment. It must be caught if it has
/// forgotten anything, and the groups must go on without it.
pub(super) fn older_disk(seed: u64) -> Coverage {
    // With the members fixed, each group keeps a quorum without that node.
    let plan = plan(seed, &[Step::Change]);
    let mut chaos = Chaos::new(Cluster::start(plan.config.clone()), &plan);
    let node = chaos.any_node();
    chaos.run_steps(&plan);
    let copy = chaos.cluster.copy_disk(node);
    chaos.run_steps(&plan);
    // Once the cluster has settled, every peer has heard how far the node has come.
    chaos.recover(&plan);
    let has_forgotten = chaos.cluster.roll_back(node, copy);
    chaos.cluster.run_for(plan.config.settings.election_timeout * 2);
    chaos.run_steps(&plan);
    chaos.cluster.heal();
    chaos.cluster.run_for(plan.config.settings.election_timeout * 2);
    chaos.recover(&plan);
    for other in plan.config.node_ids() {
        assert_eq!(chaos.cluster.is_barred(other), other == node && has_forgotten, "node {other}");
    }
    chaos.cluster.world.coverage
}

/// A node is away while groups change members. Then other nodes are lost, and the survivors are
/// recovered. No group may end up with two leaders, or lose what a surviving voter held.
pub(super) fn recovery(seed: u64) -> Coverage {
    let mut plan = plan(seed, &[]);
    plan.steps.extend([Step::Change; 60]);
    let mut chaos = Chaos::new(Cluster::start(plan.config.clone()), &plan);
    chaos.recover(&plan);
    let stale = NodeId(3);
    chaos.cluster.keep_away(stale, true);
    chaos.run_steps(&plan);
    let mut lost = vec![NodeId(1), NodeId(2)];
    lost.extend(Some(chaos.any_node()).filter(|node| *node > stale && seed.is_multiple_of(2)));
    let cluster = &mut chaos.cluster;
    cluster.keep_away(stale, false);
    cluster.give_up(&lost);
    cluster.heal();
    let survivors: Vec<_> = plan.config.node_ids().filter(|node| !lost.contains(node)).collect();
    let held = |cluster: &Cluster, group| {
        let open = survivors.iter().filter(|&&node| cluster.try_status(node, group).is_some());
        let is_member = |&&node: &&NodeId| {
            let membership = cluster.status(node, group).view.membership;
            membership.member(node).is_some_and(|member| member.kind == MemberType::Active)
        };
        open.filter(is_member).map(|&node| cluster.state(node, group).writes).max()
    };
    let before: Vec<_> = plan.config.group_ids().map(|group| held(cluster, group)).collect();
    cluster.run_for(plan.config.settings.election_timeout * 30);
    for (group, held) in plan.config.group_ids().zip(before) {
        let leads = |&&node: &&NodeId| {
            cluster.try_status(node, group).is_some_and(|it| it.view.leader == Some(node))
        };
        let leaders: Vec<_> = survivors.iter().filter(leads).collect();
        assert!(leaders.len() <= 1, "group {group} is led by all of {leaders:?}");
        let kept = leaders.first().map(|&&leader| cluster.state(leader, group).writes);
        assert!(kept.is_none() || kept >= held, "group {group} lost what a surviving voter held");
    }
    assert_eq!(cluster.count(Path::Rollback), 0);
    chaos.cluster.world.coverage
}
