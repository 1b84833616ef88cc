//! Every variant of every format: it round-trips, its bytes are pinned, and damage never panics.
//!
//! `golden.txt` has the bytes that this code writes. `version-1.txt` has the stored formats that the
//! first release wrote differently, which every later release must decode.

use std::fmt::{Debug, Write};
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::Operation;
use consensus::{
    AppendOutcome, Block, Body, BondedFollower, Command, Contradiction, Digest, Elapsed, Entry,
    Fingerprint, HardState, Header, Heartbeat, Index, LaneId, Member, MemberChange, MemberType,
    Membership, MembershipError, Message, NodeId, PartitionId, Payload, Position, Proposal,
    Receipt, ReplicaId, RequestId, Round, Run, RunId, ShardBody, ShardMessage, SnapshotMeta,
    TaggedPosition, Term, TermTag, Timestamp, VotePhase, WorkerId,
};
use fuzz::Fuzzer;
use rkyv::util::AlignedVec;

use super::call::{Call, CallBody, LeaderHint, Offer, Outcome, WireError, WireOperation};
use super::entry;
use super::frame::{self, MessageFrame, Received};
use super::state::{self, StoredContent};
use super::stored::{self, DiskId, MachineRecord, Owner, StoredMeta};
use crate::Error;
use crate::format::archive::{self, FormatError};

const HEADER: Header = Header {
    group: PartitionId(0x11),
    fingerprint: Fingerprint(0x15),
    from: ReplicaId(0x12),
    to: ReplicaId(0x13),
    term: Term(0x14),
};
const POSITION: Position = Position { term: Term(0x21), index: Index(0x22) };
const TAGGED_POSITION: TaggedPosition =
    TaggedPosition { position: POSITION, tag: TermTag([0x29, 0x2a, 0x2b]) };
const CLOCK: Elapsed = Elapsed(0x2324_2526_2728);
const REQUEST: RequestId = RequestId(*b"0123456789abcdef");
const DATA: Bytes = Bytes::from_static(b"data");

type Decode = dyn Fn(&[u8]) -> Result<String, FormatError>;

/// A value, as its bytes and as the text that decoding them must print.
struct Sample {
    name: String,
    /// The name of its format in error messages.
    format: &'static str,
    bytes: Vec<u8>,
    value: String,
    decode: Box<Decode>,
}

fn sample<T: Debug + 'static>(
    (format, variant): (&'static str, &str),
    bytes: impl Into<Vec<u8>>,
    value: &T,
    decode: fn(&[u8]) -> Result<T, FormatError>,
) -> Sample {
    Sample {
        name: format!("{format} {variant}").trim_end().to_owned(),
        format,
        bytes: bytes.into(),
        value: format!("{value:?}"),
        decode: Box::new(move |bytes| decode(bytes).map(|value| format!("{value:?}"))),
    }
}

/// A joint membership with a member of each type.
fn membership() -> Arc<Membership> {
    use MemberType::{Active, Inactive, Passive, Reserve};
    let members = (1..).zip([Active, Passive, Reserve, Inactive]);
    let member = |(number, kind)| Member {
        node: NodeId(number),
        replica: ReplicaId(number + 4),
        kind,
        outgoing_voter: number % 2 == 0,
    };
    Arc::new(Membership::new(members.map(member).collect(), ReplicaId(9)).unwrap())
}

fn meta() -> SnapshotMeta {
    SnapshotMeta {
        position: POSITION,
        tag: TAGGED_POSITION.tag,
        membership: membership(),
        clock: CLOCK,
    }
}

fn offer() -> Offer {
    Offer::new(HEADER, &meta())
}

fn entries() -> [(&'static str, Entry); 8] {
    let (term, time) = (Term(0x32), Timestamp(0x31));
    let command = |request: Option<RequestId>| {
        Payload::Command(Command { time, label: request.map(Into::into), data: DATA })
    };
    [
        ("no-op", Elapsed::UNTIMED, Payload::Tick(Timestamp(0))),
        ("membership", Elapsed::UNTIMED, Payload::Membership(membership())),
        ("command", Elapsed::UNTIMED, command(None)),
        ("request", Elapsed::UNTIMED, command(Some(REQUEST))),
        ("tick", CLOCK, Payload::Tick(time)),
        ("timed membership", CLOCK, Payload::Membership(membership())),
        ("timed command", CLOCK, command(None)),
        ("timed request", CLOCK, command(Some(REQUEST))),
    ]
    .map(|(name, clock, payload)| (name, Entry { term, clock, payload }))
}

/// A state as format version 1 could hold it.
fn first_state() -> HardState {
    HardState {
        fingerprint: Fingerprint::UNRECORDED,
        replica: ReplicaId(0x41),
        term: Term(0x42),
        vote: Some(NodeId(0x43)),
        terms: vec![TaggedPosition { tag: TermTag::UNKNOWN, ..TAGGED_POSITION }],
        memberships: vec![(Index(0x44), membership())],
        ..HardState::default()
    }
}

fn receipt(clock: Elapsed) -> Receipt {
    let (index, time) = (Index(0x51), Timestamp(0x52));
    Receipt { id: REQUEST, index, clock, time, fingerprint: 0x53, reply: DATA }
}

fn contents() -> [(&'static str, StoredContent); 3] {
    let (serial, bytes) = (0x71, 0x72);
    [
        ("inline", StoredContent::Inline(DATA)),
        ("file", StoredContent::File { serial, bytes }),
        ("transient", StoredContent::Transient { serial, bytes }),
    ]
}

fn stored_samples() -> Vec<Sample> {
    let contradiction =
        Contradiction { leader: NodeId(0x47), position: POSITION, is_emptied: true };
    let state = HardState {
        fingerprint: Fingerprint(0x45),
        clock: CLOCK,
        committed: Index(0x48),
        recoveries_at_creation: 0x46,
        contradiction: Some(contradiction),
        terms: vec![TAGGED_POSITION],
        ..first_state()
    };
    let receipt = receipt(CLOCK);
    let owner = Owner { partition: PartitionId(0x54), disk: DiskId(*b"the disk of no.3") };
    let tombstone = ReplicaId(0x61);
    let mut samples = vec![
        sample(
            ("receipt", ""),
            stored::encode_receipt(&receipt),
            &MachineRecord::Receipt(receipt),
            stored::decode_machine_record,
        ),
        sample(
            ("receipt", "of the owner"),
            stored::encode_owner(owner),
            &MachineRecord::Owner(owner),
            stored::decode_machine_record,
        ),
        sample(
            ("tombstone", ""),
            stored::encode_tombstone(tombstone),
            &tombstone,
            stored::decode_tombstone,
        ),
        sample(
            ("snapshot metadata", ""),
            archive::encode(&StoredMeta::from(&meta())),
            &meta(),
            |bytes| archive::decode::<StoredMeta>(bytes)?.with((&meta()).into()),
        ),
        sample(("snapshot offer", ""), archive::encode(&offer()), &(HEADER, meta()), |bytes| {
            archive::decode::<Offer>(bytes)?.open()
        }),
    ];
    for (name, state) in [("blank", HardState::default()), ("full", state)] {
        let bytes = state::encode_state(&state);
        samples.push(sample(("replica state", name), bytes, &state, state::decode_state));
    }
    for (name, content) in contents() {
        let bytes = state::encode_snapshot(&meta(), content.clone());
        let record = (meta(), content);
        samples.push(sample(("snapshot record", name), bytes, &record, state::decode_snapshot));
    }
    for (name, entry) in entries() {
        let mut bytes = Vec::new();
        entry::encode(&entry, |parts| bytes = parts.concat());
        let decode = |bytes: &[u8]| entry::decode(Bytes::copy_from_slice(bytes));
        samples.push(sample(("log entry", name), bytes, &entry, decode));
    }
    samples
}

fn bodies() -> Vec<(&'static str, Body)> {
    let (round, index) = (Round(0x81), Index(0x82));
    let request_vote = |phase, invited| Body::RequestVote { phase, last: POSITION, invited };
    let vote_reply = |phase, granted| Body::VoteReply { phase, granted };
    let append = |entries| Body::Append {
        previous: TAGGED_POSITION,
        committed: index,
        is_bulk: !Vec::is_empty(&entries),
        entries,
    };
    let reply = |outcome, committed, vouches: bool| Body::AppendReply {
        outcome,
        committed,
        vouches,
        worker: vouches.then_some(WorkerId(3)),
    };
    let rejected = AppendOutcome::Rejected { previous: index, hint: POSITION };
    vec![
        ("request for a pre-vote", request_vote(VotePhase::PreVote, false)),
        ("request for a vote", request_vote(VotePhase::Vote, true)),
        ("pre-vote", vote_reply(VotePhase::PreVote, false)),
        ("vote", vote_reply(VotePhase::Vote, true)),
        ("empty append", append(Vec::new())),
        ("append", append(entries().map(|(_, entry)| entry).into())),
        ("standby", Body::Standby(membership())),
        ("matched", reply(AppendOutcome::Matched(index), Index(0x83), true)),
        ("rejected", reply(rejected, Index(0), false)),
        ("withdraw", Body::Withdraw),
        ("confirm", Body::Confirm(round)),
        ("confirmed", Body::Confirmed(round)),
        ("read index", Body::ReadIndex(round)),
        ("read index reply", Body::ReadIndexReply(round, index)),
        ("timeout now", Body::TimeoutNow),
        ("ask applied", Body::AskApplied(index)),
        ("applied", Body::Applied(index)),
        ("committed", Body::Committed { first: index, last: TAGGED_POSITION }),
        ("removed", Body::Removed { membership: membership(), index }),
        ("conflict", Body::Conflict { is_answer: true }),
        ("inquiry", Body::Inquiry(POSITION)),
        ("nothing later", Body::InquiryReply(None)),
        ("later membership", Body::InquiryReply(Some(membership()))),
    ]
}

/// A block with a plain run of two commands, and a run of one that has a request id.
fn block() -> Block {
    let run = |has_requests: bool, commands| Run {
        group: HEADER.group,
        term: POSITION.term,
        tag: TAGGED_POSITION.tag,
        first: POSITION.index,
        clock: CLOCK,
        labels: has_requests.then_some(consensus::LabelKind::Request),
        commands,
    };
    let (runs, data) =
        (vec![run(false, 0..2), run(true, 2..3)], [&DATA[..], &REQUEST.0, &DATA].concat());
    Block::new(Timestamp(0x31), runs, [4, 0, 20], data.into()).unwrap()
}

fn shard_bodies() -> [(&'static str, ShardBody); 6] {
    let (lane, run, round) = (LaneId(0xd1), RunId(0xd2), Round(0xd3));
    let replicate =
        |left_out, block| ShardBody::Replicate { lane, left_out, block, committed: run };
    let owed = vec![BondedFollower { group: HEADER.group, replica: HEADER.to, term: HEADER.term }];
    [
        ("block", replicate(Vec::new(), Some(Arc::new(block())))),
        ("watermark", replicate(vec![HEADER.group], None)),
        (
            "acknowledgement",
            ShardBody::Acknowledge { lane, exceptions: vec![(HEADER.group, run)], durable: run },
        ),
        ("end of a lane", ShardBody::Close(lane)),
        ("question for reads", ShardBody::Confirm(round, owed.clone())),
        ("answer for reads", ShardBody::Confirmed(round, owed)),
    ]
}

fn operations() -> [Operation; 5] {
    let node = NodeId(0x91);
    [
        Operation::Submit(Proposal { label: None, data: DATA }),
        Operation::Submit(Proposal { label: Some(REQUEST.into()), data: DATA }),
        Operation::Query(DATA),
        Operation::ChangeMembers(vec![
            MemberChange::Add(node, MemberType::Reserve),
            MemberChange::Promote(node),
            MemberChange::Demote(node),
            MemberChange::Remove(node),
        ]),
        Operation::Transfer(node),
    ]
}

fn errors() -> [Error; 17] {
    let node = NodeId(0xa1);
    [
        Error::OutcomeUnknown,
        Error::NoLeader,
        Error::Overloaded,
        Error::DiskFull,
        Error::TooManyRequestIds,
        Error::Busy,
        Error::NotCaughtUp(node),
        Error::TooLarge(0xa2),
        Error::RequestIdReused,
        Error::NotAVoter(node),
        Error::UnknownNode(node),
        Error::QueryFailed("a long enough cause".to_owned()),
        MembershipError::NoVoter.into(),
        MembershipError::TooManyVoters.into(),
        MembershipError::TooManyMembers.into(),
        MembershipError::NamedTwice(node).into(),
        MembershipError::NotAMember(node).into(),
    ]
}

fn calls() -> [(&'static str, Vec<CallBody>); 5] {
    let ticket = 0xb1;
    let ask = |operation| CallBody::Ask {
        ticket,
        term: 0xb2,
        timeout_ms: 0xb3,
        operation: WireOperation::of(&operation).unwrap(),
    };
    let answer = |outcome| CallBody::Answer { ticket, outcome };
    let leader = LeaderHint::Leader { node: 0xb4, term: 0xb5 };
    let places = [LeaderHint::NoReplica, LeaderHint::NoLeader, leader].map(CallBody::Located);
    [
        ("asks", operations().map(ask).into()),
        ("answers", [Outcome::Done(DATA), Outcome::Redirected(leader)].map(answer).into()),
        ("failures", errors().map(|error| answer(Outcome::Failed(error.into()))).into()),
        ("locating", places.into_iter().chain([CallBody::Locate]).collect()),
        ("snapshot", vec![CallBody::Snapshot(Box::new(offer()), DATA)]),
    ]
}

/// Decodes a frame from an aligned copy, as the transport would deliver it, and prints the result.
fn decode_frame(bytes: &[u8]) -> Result<String, FormatError> {
    let mut aligned = AlignedVec::<16>::new();
    aligned.extend_from_slice(bytes);
    Ok(match frame::decode(Bytes::from_owner(aligned))? {
        Received::Messages(messages) => {
            format!("{:?}", messages.decode()?.collect::<Result<Vec<_>, _>>()?)
        }
        other => format!("{other:?}"),
    })
}

fn message_frame(name: &str, bodies: impl IntoIterator<Item = Body>) -> Sample {
    let header = HEADER;
    let messages = Vec::from_iter(bodies.into_iter().map(|body| Message { header, body }));
    let mut frame = MessageFrame::default();
    messages.iter().for_each(|message| frame.push(message.clone()));
    sample(("frame", name), frame.take().unwrap(), &format!("{messages:?}"), decode_frame)
}

fn samples() -> Vec<Sample> {
    let mut samples = stored_samples();
    let heartbeat = Heartbeat { digest: Digest(0xc1) };
    for (name, is_full) in [("heartbeat", false), ("heartbeat of a full node", true)] {
        let bytes = frame::encode_heartbeat(heartbeat, is_full);
        let value = format!("{:?}", Received::Heartbeat { heartbeat, is_full });
        samples.push(sample(("frame", name), bytes, &value, decode_frame));
    }
    samples.extend(bodies().into_iter().map(|(name, body)| message_frame(name, [body])));
    for (name, body) in shard_bodies() {
        let message = ShardMessage { from: WorkerId(1), to: WorkerId(2), body };
        let bytes = Bytes::from(frame::encode_shard(&message).0.concat());
        samples.push(sample(
            ("frame", name),
            bytes,
            &format!("{:?}", Received::Shard(message)),
            decode_frame,
        ));
    }
    let addressed = |bodies: Vec<_>| {
        Vec::from_iter(bodies.into_iter().map(|body| Call::new(HEADER.group, body)))
    };
    for ((name, sent), (_, expected)) in calls().into_iter().zip(calls()) {
        let bytes = frame::encode_calls(addressed(sent));
        let value = format!("{:?}", Received::Calls(addressed(expected)));
        samples.push(sample(("frame", name), bytes, &value, decode_frame));
    }
    samples
}

#[test]
fn every_variant_round_trips() {
    let all_in_one = message_frame("all", bodies().into_iter().map(|(_, body)| body));
    for sample in samples().into_iter().chain([all_in_one]) {
        assert_eq!((sample.decode)(&sample.bytes), Ok(sample.value));
    }
    for operation in operations() {
        let back = Operation::from(WireOperation::of(&operation).unwrap());
        assert_eq!(format!("{back:?}"), format!("{operation:?}"));
    }
    for error in errors() {
        assert_eq!(Error::from(WireError::from(error.clone())), error);
    }
}

#[test]
fn the_journal_stores_a_run_as_the_entries_that_it_stands_for() {
    let block = block();
    for run in block.runs() {
        let prefix = entry::run_prefix(run, block.time());
        let stored =
            block.commands(run).map(|rest| entry::decode([&prefix, rest].concat().into()).unwrap());
        assert_eq!(stored.collect::<Vec<_>>(), block.entries(run).collect::<Vec<_>>());
    }
}

#[test]
fn the_bytes_are_pinned() {
    let mut listing = String::new();
    for sample in samples() {
        let digits: String = sample.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        writeln!(listing, "{}: {digits}", sample.name).unwrap();
    }
    assert!(listing == include_str!("golden.txt"), "the bytes are now:\n{listing}");
}

#[test]
fn version_1_records_decode_with_no_partition_clock_and_no_recorded_fingerprint() {
    let released = |name: &str| -> Vec<u8> {
        let mut lines = include_str!("version-1.txt").lines();
        let digits = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap();
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        (0..digits.len()).step_by(2).map(byte).collect()
    };
    let untimed = stored::MachineRecord::Receipt(receipt(Elapsed::UNTIMED));
    assert_eq!(stored::decode_machine_record(&released("receipt")), Ok(untimed));
    assert_eq!(state::decode_state(&released("replica state blank")), Ok(HardState::default()));
    assert_eq!(state::decode_state(&released("replica state full")), Ok(first_state()));
    for (name, content) in contents() {
        let found = state::decode_snapshot(&released(&format!("snapshot record {name}"))).unwrap();
        let expected =
            (SnapshotMeta { clock: Elapsed::UNTIMED, tag: TermTag::UNKNOWN, ..meta() }, content);
        assert_eq!(format!("{found:?}"), format!("{expected:?}"));
    }
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    for mut sample in samples() {
        let version = match sample.format {
            "log entry" => 0,
            "frame" => u32::from_le_bytes(*sample.bytes.last_chunk().unwrap()) as usize - 1,
            _ => sample.bytes.len() - 1,
        };
        sample.bytes[version] = 99;
        let message = (sample.decode)(&sample.bytes).unwrap_err().to_string();
        let expected = format!("the {} has format version 99", sample.format);
        assert!(message.starts_with(&expected), "{message}");
    }
}

/// A log entry is the exception. Its length is kept by the log or the frame around it, so an entry that
/// is cut short may decode as a different entry.
#[test]
fn bytes_that_are_cut_short_never_pass_for_the_value() {
    for sample in samples() {
        for length in 0..sample.bytes.len() {
            if let Ok(value) = (sample.decode)(&sample.bytes[..length]) {
                assert_eq!(sample.format, "log entry", "{} at {length}", sample.name);
                assert_ne!(value, sample.value);
            }
        }
    }
}

/// These formats have no checksum of their own, so only a flip that breaks the structure is refused.
/// The checksums of the layers around them catch a flipped number.
#[test]
fn a_flipped_bit_never_panics() {
    for mut sample in samples() {
        let mut refusals = 0;
        for bit in 0..sample.bytes.len() * 8 {
            sample.bytes[bit / 8] ^= 1 << (bit % 8);
            refusals += usize::from((sample.decode)(&sample.bytes).is_err());
            sample.bytes[bit / 8] ^= 1 << (bit % 8);
        }
        assert!(refusals > 0, "{} is not validated", sample.name);
    }
}

/// Repairs the lengths in a mutated frame. If no archive ends where the frame says, the whole frame is
/// taken to be the archive.
fn mend_frame(frame: &mut [u8]) {
    let Some((rest, length)) = frame.split_last_chunk_mut() else { return };
    let archive = rest.get(..u32::from_le_bytes(*length) as usize).unwrap_or_default();
    let trailer = archive.split_last_chunk::<5>();
    if !trailer.is_some_and(|(body, end)| end.starts_with(&(body.len() as u32).to_le_bytes())) {
        *length = (rest.len() as u32).to_le_bytes();
        archive::mend(rest);
    }
}

#[test]
fn fuzz_every_format() {
    let mut samples = samples();
    samples.sort_by_key(|sample| sample.format);
    for samples in samples.chunk_by(|one, other| one.format == other.format) {
        let Sample { format, decode, .. } = &samples[0];
        let fuzzer =
            Fuzzer::new(&format!("the {format}"), samples.iter().map(|sample| &*sample.bytes));
        let fuzzer = match *format {
            "log entry" => fuzzer,
            // An append reserves room for up to 1,024 entries before it finds them.
            "frame" => fuzzer.mending(mend_frame).allowing(128 << 10),
            _ => fuzzer.mending(archive::mend),
        };
        fuzzer.run(|bytes| decode(bytes).map(drop));
    }
}
