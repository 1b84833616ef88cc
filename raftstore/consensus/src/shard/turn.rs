//! The work that a shard does by itself: running the timers that are due, and flushing.
//!
//! A *flush* works out the writes, messages and entries to apply that follow from the inputs so far.
//! However many groups wrote, it ends with at most one batch for the journal. Batches thus grow with
//! the load, and nothing waits to fill one. This is the batching of section 10.2.2 of the Raft thesis,
//! applied across groups.

use super::Shard;
use crate::groups::OpenGroup;
use crate::output::Outbox;

/// About how many groups, with all that they point to, fit in a core's own cache.
const WARM_GROUPS: usize = 512;

impl Shard {
    /// Does all that is due by the clock: the check for a stalled journal, group timers, campaigns,
    /// wakes, lane upkeep and the storing of commit indexes. Call it a few times in each heartbeat
    /// interval.
    pub(crate) fn tick(&mut self) {
        let now = self.context.now;
        if !self.context.syncing.is_empty()
            && now - self.journal_moved > self.context.settings.stall_timeout()
        {
            self.set_journal_stalled(true);
        }
        self.run_timers();
        self.begin_campaigns();
        while let Some((id, wake)) = self.wakes.take_due(now) {
            // Looking at a wake leaves the group in its lane. Only appending the tick takes it out.
            let due = self.visit(id).and_then(|(group, _)| group.tick_due(wake));
            let later = match due {
                Some(due) if due <= now => {
                    self.touch(id).and_then(|(it, context)| it.tick(context))
                }
                due => due,
            };
            later.into_iter().for_each(|moment| self.wakes.set(id, wake, moment));
        }
        for id in self.lanes.tick(&mut self.groups, &mut self.context) {
            let open = self.groups.touch(id).expect("the group has just been reviewed");
            if open.group.has_unsaved_commit() && !std::mem::replace(&mut open.awaits_saving, true)
            {
                self.unsaved_commits.push_due(id);
            }
        }
        for id in self.unsaved_commits.take(now) {
            if let Some(open) = self.groups.touch(id) {
                open.awaits_saving = false;
                open.group.save_commit();
            }
        }
        if self.unsettled == 0 {
            self.unsaved_commits.shrink();
            self.groups.touched.shrink_to(1024);
        }
    }

    /// Ends the turn: flushes the touched groups, and does the work that lanes and reads save up for a
    /// whole turn.
    pub(crate) fn end_turn(&mut self) -> &mut Outbox {
        // Lanes release first, because a release can touch groups, which this flush must then see.
        self.lanes.release(&mut self.groups, &mut self.context);
        self.flush_groups();
        self.lanes.send(&mut self.context);
        self.context.ask_questions();
        self.end_batch()
    }

    /// Flushes the touched groups in the middle of a turn, while they are still in the processor's
    /// cache. Open blocks and the questions for reads wait for the end of the turn.
    pub(crate) fn flush(&mut self) -> &mut Outbox {
        self.flush_groups();
        self.end_batch()
    }

    fn run_timers(&mut self) {
        let now = self.context.now;

        // The more groups are busy, the longer each waits before it sends a commit notice or a retry.
        self.context.commit_notice_delay =
            self.context.settings.commit_notice_delay(self.timers.len());
        self.context.slack = self.context.settings.slack(self.unsettled);
        while let Some((slot, due)) = self.timers.take_due(now) {
            for (at, &id) in due.iter().enumerate() {
                self.groups.look_ahead(&due[at..], |id| *id);
                // Timers are never cancelled, so this entry may have been replaced by an earlier one,
                // or its group may have settled.
                let is_needed = |open: &mut OpenGroup| {
                    open.timer.take_if(|timer| *timer == slot).is_some()
                        && (open.is_unsettled || open.is_touched)
                };
                if self.groups.get_mut(id).is_some_and(is_needed)
                    && let Some(open) = self.groups.touch(id)
                {
                    // A group in a lane does not know where its log ends, so only its reads are
                    // retried.
                    match open.is_in_lane {
                        true => open.group.retry_reads(),
                        false => open.group.on_timer(&mut self.context),
                    }
                }
            }
        }
    }

    /// Starts as many of the queued campaigns as there is room for.
    fn begin_campaigns(&mut self) {
        let context = &mut self.context;
        context.campaigns.advance(context.now);
        while let Some((id, priority)) = context.campaigns.next() {
            self.groups.look_ahead(context.campaigns.following(priority), |id| *id);
            if self.groups.get_mut(id).is_some_and(|open| open.group.on_dequeued(priority))
                && let Some(open) = self.groups.touch(id)
                && open.group.campaign(context)
            {
                open.campaign.take().into_iter().for_each(|began| context.campaigns.end(began));
                open.campaign = context.campaigns.begin(priority);
            }
        }
    }

    /// Flushes each touched group, and then sets its timer or notes that it has settled.
    fn flush_groups(&mut self) {
        // Groups that waited for room in a window go first, or busy ones could starve them.
        while let Some((peer, id)) = self.context.links.next_with_room() {
            if let Some((group, context)) = self.touch(id) {
                group.on_room(context, peer);
            }
        }
        let context = &mut self.context;
        let mut touched = std::mem::take(&mut self.groups.touched);
        // A tick or a link event can touch more groups than stay in the cache. Sorted by id, they
        // mostly lie in order in memory, both here and wherever their messages and writes go.
        let are_cold = touched.len() > WARM_GROUPS;
        if are_cold {
            touched.sort_unstable();
        }
        for (at, &id) in touched.iter().enumerate() {
            if are_cold {
                self.groups.look_ahead(&touched[at..], |id| *id);
            }
            let Some(open) = self.groups.get_mut(id) else {
                continue;
            };
            open.is_touched = false;
            self.lanes.update(context, id, open);
            // A follower that is given a read index cannot apply that far until the watermark reaches
            // it, so the lane sends the watermark in this turn.
            if open.is_in_lane && open.group.has_remote_reads() {
                self.lanes.announce(id);
            }
            open.group.flush(context);
            if context.awaited.is_news(id, open.group.committed()) && !open.is_in_lane {
                open.group.announce_commit(context);
            }
            if let Some(began) = open.campaign.take_if(|_| !open.group.is_campaigning()) {
                context.campaigns.end(began);
            }
            let due = if open.is_in_lane {
                self.lanes.set_watched(id, open.group.watches_lane());
                open.group.next_retry(context)
            } else {
                if !open.awaits_saving && open.group.has_unsaved_commit() {
                    open.awaits_saving = true;
                    self.unsaved_commits.push(id, context.now);
                }
                open.group.next_timer(context)
            };
            self.unsettled += u32::from(due.is_some());
            self.unsettled -= u32::from(std::mem::replace(&mut open.is_unsettled, due.is_some()));
            match due.map(|due| self.timers.slot_for(due)) {
                None => open.group.shrink(),
                Some(due) if open.timer.is_none_or(|timer| due < timer) => {
                    open.timer = Some(due);
                    self.timers.push(due, id);
                }
                Some(_) => {}
            }
        }
        touched.clear();
        self.groups.touched = touched;
    }

    /// Closes the current batch of writes, if it holds any or something waits for it, and gives its id
    /// to the outbox.
    fn end_batch(&mut self) -> &mut Outbox {
        let context = &mut self.context;
        context.outbox.write_id = None;
        if !context.outbox.changes.is_empty()
            || !context.unsynced.messages.is_empty()
            || context.unsynced.is_awaited
        {
            if context.syncing.is_empty() {
                self.journal_moved = context.now;
            }
            context.syncing.push_back((context.writing, std::mem::take(&mut context.unsynced)));
            context.outbox.write_id = Some(context.writing);
            context.writing.0 += 1;
        }
        &mut context.outbox
    }
}
