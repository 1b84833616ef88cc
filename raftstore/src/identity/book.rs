//! The address book that a node with seeds stores, and shares with the other nodes.
//!
//! Each node has one *listing*, and of two listings for a node the one with the higher version counts. So
//! books can be merged in any order, and all nodes end with the same one. A node has the last word on its
//! own address: if it finds another listed for it, it lists its own again, with a higher version.

use std::collections::BTreeMap;
use std::{fs, io};

use consensus::NodeId;
use rkyv::{Archive, Deserialize, Serialize};

use super::{Identity, IdentityError, checked_file};
use crate::format::archive::{self, formats};

const FILE_NAME: &str = "addresses";
/// The most nodes in a book, counting those that have been removed.
pub(crate) const MAX_LISTINGS: usize = 4096;

formats! {
    Book = "address book", version 1;
}

/// What a book says of one node.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize,
)]
pub(crate) struct Listing {
    version: u64,
    /// The node's `host:port`, or `None` if it has been removed.
    pub(crate) address: Option<String>,
}

/// The listings, by node id.
#[derive(Clone, Debug, Default, PartialEq, Archive, Serialize, Deserialize)]
pub(crate) struct Book(Vec<(u64, Listing)>);

impl Book {
    pub(crate) fn listings(&self) -> impl Iterator<Item = (NodeId, &Listing)> {
        self.0.iter().map(|(node, listing)| (NodeId(*node), listing))
    }

    pub(crate) fn listing(&self, node: NodeId) -> Option<&Listing> {
        self.0.binary_search_by_key(&node.0, |(node, _)| *node).ok().map(|at| &self.0[at].1)
    }

    /// Lists a node at this address, or as removed. Returns whether that changed the book.
    pub(crate) fn set(&mut self, node: NodeId, address: Option<&str>) -> bool {
        let old = self.listing(node).cloned().unwrap_or_default();
        let new =
            Listing { version: old.version.saturating_add(1), address: address.map(From::from) };
        old.address != new.address && self.merge(&Self(vec![(node.0, new)]))
    }

    /// Takes over the listings that are newer in `other`. Returns whether there were any.
    pub(crate) fn merge(&mut self, other: &Self) -> bool {
        let (mut listings, mut has_changed) = (BTreeMap::from_iter(self.0.drain(..)), false);
        for (node, listing) in &other.0 {
            let has_room = listings.len() < MAX_LISTINGS;
            if listings.get(node).map_or(has_room, |known| known < listing) {
                listings.insert(*node, listing.clone());
                has_changed = true;
            }
        }
        self.0.extend(listings);
        has_changed
    }
}

impl Identity {
    /// Reads the stored book, which is empty if there is none.
    pub(crate) fn load_book(&self) -> Result<Book, IdentityError> {
        let file = self.folder.join(FILE_NAME);
        match fs::read(&file) {
            Ok(bytes) => checked_file::decode(file, &bytes, archive::decode),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Book::default()),
            Err(source) => Err(IdentityError::Io { folder: self.folder.clone(), source }),
        }
    }

    /// Stores the book that `latest` returns. That runs under the folder's lock, so that an older book never
    /// replaces a newer one.
    pub(crate) fn store_book(&self, latest: impl FnOnce() -> Book) -> io::Result<()> {
        let lock = self.lock.lock();
        lock.as_ref().ok_or_else(|| io::Error::other("the data folder has been released"))?;
        checked_file::store(&self.folder, FILE_NAME, archive::encode(&latest()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let mut book = Book::default();
        book.set(NodeId(7), Some("h:1"));
        let golden =
            b"\x07\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01\0\0\0h:1\xff\xff\xff\xff\xff\0\0\0\0\
            \xe0\xff\xff\xff\x01\0\0\0\x28\0\0\0\x01";
        assert_eq!(archive::encode(&book), golden);
    }

    #[test]
    fn books_merge_to_the_same_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut books = [(); 3].map(|()| Book::default());
        for step in 0..200 {
            let (at, from) = (random.usize(..3), books[random.usize(..3)].clone());
            let address = random.bool().then(|| format!("h:{step}"));
            books[at].set(NodeId(random.u64(..5)), address.as_deref());
            books[random.usize(..3)].merge(&from);
            let merged = |order: [usize; 3]| {
                let mut all = Book::default();
                order.iter().for_each(|&at| _ = all.merge(&books[at]));
                all
            };
            assert_eq!(merged([0, 1, 2]), merged([2, 0, 1]));
        }
    }
}
