//! A file system in memory, which knows what has been synced. Paths are absolute and plain.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use fastrand::Rng;
use libc::{EEXIST, ENOENT, ENOSPC};

/// No real file has a descriptor this high.
pub const FIRST_FD: c_int = 1 << 24;

pub const BLOCK: u64 = 4096;

/// The unit in which a write survives a power cut or not.
const SECTOR: usize = 512;

pub type Errno = c_int;
type InodeId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Create,
    Write,
    Resize,
    Sync,
    Rename,
    Delete,
}

#[derive(Default)]
pub struct Disk {
    pub capacity: u64,
    /// What another program has taken.
    pub ballast: u64,
    /// Without this, `fallocate` succeeds but allocates nothing, as on ZFS.
    pub preallocates: bool,
    pub max_open_files: usize,
    /// The shares of the server's reads, and of its writes and syncs, that fail.
    pub read_errors: f32,
    pub write_errors: f32,
    /// How many writes to tables found no space.
    pub starved_writes: u64,
    inodes: BTreeMap<InodeId, Inode>,
    names: BTreeMap<String, InodeId>,
    synced_names: BTreeMap<String, InodeId>,
    /// A folder is durable as soon as it is made.
    folders: BTreeSet<String>,
    open: BTreeMap<c_int, OpenFile>,
    last_number: u64,
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    synced: Vec<u8>,
    /// A file that was only ever grown by a `fallocate` that did nothing takes no space.
    is_hollow: bool,
    /// Its names and open descriptors.
    users: u32,
}

pub struct OpenFile {
    pub path: String,
    pub position: u64,
    pub appends: bool,
    /// `None` for a folder.
    inode: Option<InodeId>,
    is_servers: bool,
    /// The names that a listing has yet to give, and room for the present one.
    pub unlisted: Vec<String>,
    pub entry: Option<Box<libc::dirent64>>,
}

pub struct Metadata {
    pub is_folder: bool,
    pub len: u64,
    pub allocated: u64,
}

impl Inode {
    fn allocated(&self) -> u64 {
        if self.is_hollow || self.users == 0 {
            return 0;
        }
        (self.bytes.len() as u64).next_multiple_of(BLOCK)
    }
}

impl Disk {
    pub fn new(capacity: u64, preallocates: bool, max_open_files: usize) -> Self {
        Self {
            capacity,
            preallocates,
            max_open_files,
            folders: BTreeSet::from([String::new()]),
            ..Self::default()
        }
    }

    pub fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.used() + self.ballast)
    }

    fn used(&self) -> u64 {
        self.inodes.values().map(Inode::allocated).sum()
    }

    pub(super) fn open(
        &mut self,
        path: &str,
        flags: c_int,
        is_server: bool,
    ) -> Result<c_int, Errno> {
        let mut inode = self.names.get(path).copied();
        if inode.is_some() && flags & libc::O_EXCL != 0 {
            return Err(EEXIST);
        }
        if inode.is_none() && !self.folders.contains(path) {
            if flags & libc::O_CREAT == 0 || !self.folders.contains(parent(path)) {
                return Err(ENOENT);
            }
            self.last_number += 1;
            self.inodes.insert(self.last_number, Inode::default());
            self.name(path, self.last_number);
            inode = Some(self.last_number);
        }
        if let Some(id) = inode {
            let inode = self.inodes.get_mut(&id).unwrap();
            inode.users += 1;
            if flags & libc::O_TRUNC != 0 {
                inode.bytes.clear();
            }
        }

        self.last_number += 1;
        let fd = FIRST_FD + self.last_number as c_int;
        let file = OpenFile {
            path: path.into(),
            position: 0,
            appends: flags & libc::O_APPEND != 0,
            inode,
            is_servers: is_server,
            unlisted: Vec::new(),
            entry: None,
        };
        self.open.insert(fd, file);
        let files = self.open.values().filter(|file| file.is_servers).count();
        assert!(files <= self.max_open_files, "{files} files are open");
        Ok(fd)
    }

    pub(super) fn close(&mut self, fd: c_int) {
        if let Some(id) = self.open.remove(&fd).unwrap().inode {
            self.inodes.get_mut(&id).unwrap().users -= 1;
        }
    }

    pub(super) fn file(&mut self, fd: c_int) -> &mut OpenFile {
        self.open.get_mut(&fd).unwrap()
    }

    pub(super) fn read(&mut self, fd: c_int, into: &mut [u8], offset: u64) -> usize {
        let rest = self.inode(fd).bytes.get(offset as usize..);
        let rest = rest.unwrap_or_default();
        let len = rest.len().min(into.len());
        into[..len].copy_from_slice(&rest[..len]);
        len
    }

    pub(super) fn write(&mut self, fd: c_int, bytes: &[u8], offset: u64) -> Result<(), Errno> {
        let end = offset as usize + bytes.len();
        if end > self.inode(fd).bytes.len() {
            self.resize(fd, end as u64)?;
        }
        self.inode(fd).bytes[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn resize(&mut self, fd: c_int, len: u64) -> Result<(), Errno> {
        let inode = self.inode(fd);
        let needed = len.saturating_sub(inode.allocated());
        if !inode.is_hollow && needed > 0 && needed.next_multiple_of(BLOCK) > self.free() {
            if self.file(fd).path.ends_with(".table") {
                self.starved_writes += 1;
            }
            return Err(ENOSPC);
        }
        let bytes = &mut self.inode(fd).bytes;
        let added = (len as usize).saturating_sub(bytes.len());
        bytes.truncate(len as usize);
        // Without optimisation, this is much faster than `resize`.
        bytes.extend_from_slice(&vec![0; added]);
        Ok(())
    }

    pub(super) fn allocate(&mut self, fd: c_int, end: u64) -> Result<(), Errno> {
        self.inode(fd).is_hollow = !self.preallocates;
        if end <= self.inode(fd).bytes.len() as u64 {
            return Ok(());
        }
        self.resize(fd, end)
    }

    pub(super) fn sync(&mut self, fd: c_int) {
        if self.file(fd).inode.is_some() {
            let inode = self.inode(fd);
            inode.synced.clone_from(&inode.bytes);
            return;
        }
        let folder = self.file(fd).path.clone();
        self.synced_names.retain(|path, _| parent(path) != folder);
        let names = self.names.iter().filter(|(path, _)| parent(path) == folder);
        self.synced_names
            .extend(names.map(|(path, &id)| (path.clone(), id)));
        let durable = BTreeSet::from_iter(self.synced_names.values());
        self.inodes
            .retain(|id, inode| inode.users > 0 || durable.contains(id));
    }

    pub(super) fn metadata(&self, path: &str) -> Result<Metadata, Errno> {
        match self.names.get(path) {
            None if !self.folders.contains(path) => Err(ENOENT),
            inode => Ok(self.describe(inode.copied())),
        }
    }

    pub(super) fn metadata_of(&self, fd: c_int) -> Metadata {
        self.describe(self.open[&fd].inode)
    }

    pub(super) fn list(&self, folder: &str) -> Vec<String> {
        let paths = self.names.keys().chain(&self.folders);
        let inside = paths.filter(|path| !path.is_empty() && parent(path) == folder);
        inside.map(|path| path[folder.len() + 1..].into()).collect()
    }

    pub(super) fn make_folder(&mut self, path: &str) -> Result<(), Errno> {
        if self.metadata(path).is_ok() {
            return Err(EEXIST);
        }
        self.folders.insert(path.into());
        Ok(())
    }

    /// Gives a file another name, in place of any file that has it.
    pub(super) fn link(&mut self, from: &str, to: &str) -> Result<(), Errno> {
        let &id = self.names.get(from).ok_or(ENOENT)?;
        let _ = self.delete(to);
        self.name(to, id);
        Ok(())
    }

    pub(super) fn delete(&mut self, path: &str) -> Result<(), Errno> {
        let id = self.names.remove(path).ok_or(ENOENT)?;
        self.inodes.get_mut(&id).unwrap().users -= 1;
        Ok(())
    }

    pub(super) fn close_servers_files(&mut self) {
        let servers = self.open.iter().filter(|(_, file)| file.is_servers);
        for fd in Vec::from_iter(servers.map(|(&fd, _)| fd)) {
            self.close(fd);
        }
    }

    /// Each name, length and sector ends up either as it was last synced or as it is now.
    pub(super) fn lose_unsynced(&mut self, rng: &mut Rng) {
        let survival = rng.choice([0.0, 0.5, 0.9]).unwrap();
        let paths = self.names.keys().chain(self.synced_names.keys());
        for path in BTreeSet::from_iter(paths.cloned()) {
            if rng.f32() >= survival {
                let _ = self.delete(&path);
                if let Some(&id) = self.synced_names.get(&path) {
                    self.name(&path, id);
                }
            }
        }
        self.synced_names = self.names.clone();

        for inode in self.inodes.values_mut() {
            let mut left = std::mem::take(&mut inode.synced);
            if rng.f32() < survival {
                left.resize(inode.bytes.len(), 0);
            }
            for (old, new) in left.chunks_mut(SECTOR).zip(inode.bytes.chunks(SECTOR)) {
                if rng.f32() < survival {
                    let len = old.len().min(new.len());
                    old[..len].copy_from_slice(&new[..len]);
                }
            }
            inode.bytes = left.clone();
            inode.synced = left;
        }
        // Files that come back may have given their space to others, which no real disk allows.
        self.capacity = self.capacity.max(self.used());
    }

    fn name(&mut self, path: &str, id: InodeId) {
        self.names.insert(path.into(), id);
        self.inodes.get_mut(&id).unwrap().users += 1;
    }

    fn inode(&mut self, fd: c_int) -> &mut Inode {
        self.inodes.get_mut(&self.open[&fd].inode.unwrap()).unwrap()
    }

    fn describe(&self, inode: Option<InodeId>) -> Metadata {
        let inode = inode.map(|id| &self.inodes[&id]);
        Metadata {
            is_folder: inode.is_none(),
            len: inode.map_or(0, |inode| inode.bytes.len() as u64),
            allocated: inode.map_or(0, Inode::allocated),
        }
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}
