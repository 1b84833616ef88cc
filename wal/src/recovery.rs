//! Opens a log's folder, whatever state a crash left it in.
//!
//! Recovery reads and checks everything before it changes anything, so a folder that it refuses keeps
//! the evidence. What it has read may be only in the page cache, if the last process was killed. So it
//! next makes that durable, and only then unlinks the files that nothing refers to.

use std::hash::{BuildHasher, RandomState};
use std::path::{self, Path};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::catalog::Catalog;
use crate::checkpoint::{Checkpointer, table};
use crate::control::{self, Control, Manifest};
use crate::fs::NamedFolder;
use crate::handle::Shared;
use crate::health::Health;
use crate::journal::pool::Pool;
use crate::journal::replay::Replay;
use crate::segment::{self, Segments};
use crate::table::Table;
use crate::{Error, Options, journal};

/// The name of an empty file that exists from an open until a clean close. A bad last frame can count
/// as a torn write only if this file is there.
pub(crate) const ABORT_MARKER: &str = "abort";
pub(crate) const SEGMENTS_FOLDER: &str = "segments";

pub(crate) fn recover(path: &Path, options: Options) -> Result<Shared, Error> {
    let path = path::absolute(path).map_err(|cause| Error::io("resolve", path, cause))?;
    let folder = NamedFolder::new(&options.file_system, &path)?;
    let segments = NamedFolder::new(&options.file_system, &path.join(SEGMENTS_FOLDER))?;
    let (names, segment_names) = (folder.list()?, segments.list()?);
    let has = |wanted| names.iter().any(|name| name == wanted);

    // A log's control file is made before its other files. If those exist without it, it has been lost,
    // and the folder must not be taken for a new log.
    if !has(control::NAME) && segment_names.is_empty() && !names.iter().any(|name| is_data(name)) {
        if let Some(parent) = path.parent() {
            NamedFolder::new(&options.file_system, parent)?.sync()?;
        }
        Control::create(&folder, &Manifest::new(RandomState::new().hash_one(&path)))?;
    }
    let control = Control::open(&folder)?;
    let manifest = control.manifest();
    let table = table::read(&folder, manifest.table)?;
    let replay = Replay::read(&folder, &manifest, has(ABORT_MARKER))?;

    if !has(ABORT_MARKER) {
        folder.create(ABORT_MARKER)?;
    }
    folder.sync()?;
    replay.make_durable()?;
    control.publish(|manifest| manifest.synced_before = replay.end)?;

    let used = used_names(&manifest, &table);
    for (folder, names) in [(&folder, &names), (&segments, &segment_names)] {
        let unused = names.iter().filter(|name| is_data(name) && !used.contains(*name));
        unused.for_each(|name| folder.discard(name));
    }

    Ok(Shared {
        folder,
        control,
        segments: Segments::new(segments, options.max_mappings),
        pool: Pool::new(options.journal_bytes, replay.files, manifest.replay_from, replay.end),
        catalog: Catalog::new(table, manifest.replay_from, replay.frames),
        checkpointer: Mutex::new(Checkpointer::new(manifest.next_segment)),
        health: Health::new(options.on_failure),
        before_checkpoint: options.before_checkpoint,
    })
}

/// Whether `name` is that of a journal, checkpoint or segment file.
fn is_data(name: &str) -> bool {
    name.starts_with(journal::PREFIX)
        || name.starts_with(table::PREFIX)
        || name.ends_with(segment::EXTENSION)
}

/// The names of the files that the manifest and the checkpoint refer to.
fn used_names(manifest: &Manifest, table: &Table) -> FxHashSet<String> {
    let groups = table.iter().filter_map(|(id, packed)| Some((id, packed.with_segments()?)));
    let segments =
        groups.flat_map(|(id, group)| group.segments.into_iter().map(move |it| it.file_name(id)));
    let journal = manifest.journal.iter().map(|&extent| journal::file_name(extent));
    segments.chain(journal).chain([table::file_name(manifest.table)]).collect()
}
