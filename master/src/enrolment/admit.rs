//! A cluster's side of giving an empty folder a seat. Admission is one entry in the metadata group.

use std::time::Duration;

use super::{Application, Directory, Life, Seat, Verdict};
use crate::admin::{Code, Failure, check_room_for_node};
use crate::deadline::Deadline;
use crate::metadata::{Change, NodeRecord, Stage, Summary, View};
use crate::node::Node;
use crate::planner::Vote;

/// Within the time that an applicant waits for its answer.
const DECISION_TIME: Duration = Duration::from_secs(2);

impl Node {
    pub(crate) async fn admit(&self, application: &Application) -> Verdict {
        let known = self.metadata.view();
        if known.cluster.is_none() && self.seat.founders.contains(&self.id()) {
            return Verdict::Founding { cluster_id: self.seat.cluster_id() };
        }
        match self.seat_for(application).await {
            Ok(seat) => Verdict::Admitted(seat),
            // With no quorum, what this node knows may still say more than that there is none.
            Err(failure) => Verdict::Refused(
                self.judge(&known, application, None).err().unwrap_or(failure).message,
            ),
        }
    }

    async fn seat_for(&self, application: &Application) -> Result<Seat, Failure> {
        let deadline = Deadline::after(DECISION_TIME);
        let summary = match application.replaces {
            Some(_) => Some(self.metadata.summary(deadline).await?),
            None => None,
        };
        let decide = |view: &View| {
            let record = self.judge(view, application, summary.as_ref())?;
            let (id, is_new) = (record.id, view.member(record.id).is_none());
            let change = Change::SetNodes { roster: view.roster(), nodes: vec![record] };
            Ok::<_, Failure>((is_new.then_some(change), id))
        };
        let id = self.metadata.decide(deadline, decide).await?;
        let directory = Directory::of(&*self.metadata.current_view(deadline).await?);
        Ok(Seat { id, directory, ..self.seat.clone() })
    }

    /// The applicant's record, once it is admitted. A replacement needs the nodes' `summary`.
    fn judge(
        &self,
        view: &View,
        application: &Application,
        summary: Option<&Summary>,
    ) -> Result<NodeRecord, Failure> {
        let Application { ticket, number, address, zone, cluster_name, replaces } = application;
        let refuse = |reason: String| Err(Failure::new(Code::Other, reason));
        if *cluster_name != self.seat.cluster_name {
            let ours = &self.seat.cluster_name;
            return refuse(format!("its cluster is named {ours:?}: pass that as --cluster-name"));
        }
        let vacancy = match view.nodes.get(number) {
            None => NodeRecord::expected(number.first_life(), address.clone()),
            Some(known) if known.takes_part() && known.tickets.last() == Some(ticket) => {
                return Ok(known.clone());
            }
            // Anyone who has seen an application can send it again.
            Some(known) if known.tickets.contains(ticket) => {
                return refuse(format!(
                    "this data folder of node {number} has been removed or replaced: empty it"
                ));
            }
            Some(known) if known.stage == Stage::Expected => known.clone(),
            Some(known) if known.stage == Stage::Member && *replaces == Some(Life(known.id)) => {
                let Some(summary) = summary else {
                    return refuse("the metadata group has no quorum without it".to_owned());
                };
                self.next_life(view, summary, known, false)?
            }
            Some(_) if replaces.is_some() => {
                return refuse(format!(
                    "node {number} has been removed or replaced since: stop it"
                ));
            }
            Some(known) if known.stage == Stage::Removed && replaces.is_none() => {
                NodeRecord { vote: Vote::Auto, ..known.reborn() }
            }
            Some(_) => {
                return refuse(format!(
                    "the cluster knows node {number} by another data folder. Start it on that one; if that is lost, \
                     run `master node replace {number} --addr {}`; if this is a new node, give it another --id",
                    self.book.own().address
                ));
            }
        };
        check_room_for_node(view, *number, address)?;
        let (address, zone) = (address.clone(), zone.clone());
        let tickets = [&vacancy.tickets[..], &[*ticket]].concat();
        Ok(NodeRecord { address, zone, stage: Stage::Member, tickets, ..vacancy })
    }
}
