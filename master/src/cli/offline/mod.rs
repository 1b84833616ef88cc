//! The commands that work on the data folder of a stopped node: `recover` and `wal`.
//!
//! Both open the node's log as the library's [`StoppedNode`], and use neither the store nor the
//! network. Only `recover` changes the log.

mod recover;
mod wal;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use raftstore::StoppedNode;

use crate::node::folder::DataFolder;
pub(crate) use recover::Recover;
pub(crate) use wal::Wal;

#[derive(Debug, Args)]
pub(crate) struct Folder {
    /// The node's data folder
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

impl Folder {
    fn open(&self) -> Result<StoppedNode> {
        let log = DataFolder::log_folder(&self.data_dir);
        ensure!(
            log.exists(),
            "{} is not the data folder of a node that has run",
            self.data_dir.display()
        );
        Ok(StoppedNode::open(log)?)
    }
}
