//! Files and folders. A thread of the machine sees only the machine's disk.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::slice;

use libc::{DIR, EIO};

use crate::machine::disk::{BLOCK, Errno, FIRST_FD};
use crate::machine::{Change, Disk, Visit};

/// The path without any `/` or `/.` at its end.
unsafe fn path<'a>(text: *const c_char) -> &'a str {
    let path = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    path.trim_end_matches("/.").trim_end_matches('/')
}

impl Visit {
    fn is_server(&mut self) -> bool {
        let thread = self.thread;
        self.machine().scheduler.is_server(thread)
    }

    /// The disk, after the time that a call takes. The director's calls take none.
    fn disk(&mut self) -> &mut Disk {
        if self.is_server() {
            self.delay();
        }
        &mut self.machine().disk
    }

    fn fail_at_rate(&mut self, rate: fn(&Disk) -> f32) -> Result<(), Errno> {
        let is_server = self.is_server();
        let machine = self.machine();
        if is_server && machine.rng.f32() < rate(&machine.disk) {
            return Err(EIO);
        }
        Ok(())
    }

    /// The server may stop here, and the call then never returns.
    fn changed(&mut self, change: Change, path: &str) {
        if self.is_server() {
            self.machine().note_change(change, path);
            self.delay();
        }
    }

    fn changed_file(&mut self, change: Change, fd: c_int) {
        let path = self.machine().disk.file(fd).path.clone();
        self.changed(change, &path);
    }

    /// Without an `offset`, reads at the file's position.
    fn read(&mut self, fd: c_int, into: &mut [u8], offset: Option<u64>) -> Result<isize, Errno> {
        let position = self.disk().file(fd).position;
        self.fail_at_rate(|disk| disk.read_errors)?;
        let disk = &mut self.machine().disk;
        let len = disk.read(fd, into, offset.unwrap_or(position));
        if offset.is_none() {
            disk.file(fd).position += len as u64;
        }
        Ok(len as isize)
    }

    fn write(&mut self, fd: c_int, bytes: &[u8], offset: Option<u64>) -> Result<isize, Errno> {
        let disk = self.disk();
        let start = match offset {
            Some(offset) => offset,
            None if disk.file(fd).appends => disk.metadata_of(fd).len,
            None => disk.file(fd).position,
        };
        // A write that fails is torn, unless it lies within one sector.
        let outcome = self.fail_at_rate(|disk| disk.write_errors);
        let torn = bytes.len() / 1024 * 512;
        let len = if outcome.is_ok() { bytes.len() } else { torn };
        let disk = &mut self.machine().disk;
        if len > 0 {
            disk.write(fd, &bytes[..len], start)?;
        }
        if offset.is_none() {
            disk.file(fd).position = start + len as u64;
        }
        self.changed_file(Change::Write, fd);
        outcome.map(|()| len as isize)
    }

    fn sync(&mut self, fd: c_int) -> Result<c_int, Errno> {
        self.disk();
        self.fail_at_rate(|disk| disk.write_errors)?;
        self.machine().disk.sync(fd);
        self.changed_file(Change::Sync, fd);
        Ok(0)
    }

    fn open(&mut self, path: &str, flags: c_int) -> Result<c_int, Errno> {
        let is_server = self.is_server();
        let fd = self.disk().open(path, flags, is_server)?;
        if flags & libc::O_CREAT != 0 {
            self.changed(Change::Create, path);
        }
        Ok(fd)
    }
}

replace! {
    fn open64(visit, name: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        visit.open(path(name), flags)
    }

    fn close(visit, fd: c_int) -> c_int where (fd >= FIRST_FD) {
        visit.disk().close(fd);
        Ok(0)
    }

    // `std` only asks whether the descriptor is open.
    fn fcntl(visit, fd: c_int, command: c_int, argument: usize) -> c_int where (fd >= FIRST_FD) {
        assert_eq!(command, libc::F_GETFD);
        Ok(0)
    }

    // One server runs at a time.
    fn flock(visit, fd: c_int, operation: c_int) -> c_int where (fd >= FIRST_FD) {
        Ok(0)
    }

    fn read(visit, fd: c_int, into: *mut u8, len: usize) -> isize where (fd >= FIRST_FD) {
        into.write_bytes(0, len);
        visit.read(fd, slice::from_raw_parts_mut(into, len), None)
    }

    fn pread64(visit, fd: c_int, into: *mut u8, len: usize, offset: u64) -> isize
    where (fd >= FIRST_FD) {
        visit.read(fd, slice::from_raw_parts_mut(into, len), Some(offset))
    }

    // The store passes one buffer, and asks not to wait. Half of the blocks count as cached.
    fn preadv2(visit, fd: c_int, parts: *const libc::iovec, count: c_int, offset: u64, flags: c_int)
    -> isize where (fd >= FIRST_FD) {
        if visit.machine().rng.bool() {
            return Err(libc::EAGAIN);
        }
        let into = slice::from_raw_parts_mut((*parts).iov_base.cast(), (*parts).iov_len);
        visit.read(fd, into, Some(offset))
    }

    fn mmap64(visit, at: usize, len: usize, access: c_int, flags: c_int, fd: c_int, offset: i64)
    -> isize where (fd >= FIRST_FD) {
        Err(libc::ENODEV)
    }

    fn write(visit, fd: c_int, bytes: *const u8, len: usize) -> isize where (fd >= FIRST_FD) {
        visit.write(fd, slice::from_raw_parts(bytes, len), None)
    }

    fn pwrite64(visit, fd: c_int, bytes: *const u8, len: usize, offset: u64) -> isize
    where (fd >= FIRST_FD) {
        visit.write(fd, slice::from_raw_parts(bytes, len), Some(offset))
    }

    fn lseek64(visit, fd: c_int, offset: i64, whence: c_int) -> i64 where (fd >= FIRST_FD) {
        let file = visit.disk().file(fd);
        file.position = match whence {
            libc::SEEK_SET => offset as u64,
            libc::SEEK_CUR => file.position.strict_add_signed(offset),
            other => panic!("the machine cannot seek from {other}"),
        };
        Ok(file.position as i64)
    }

    fn fsync(visit, fd: c_int) -> c_int where (fd >= FIRST_FD) {
        visit.sync(fd)
    }

    fn fdatasync(visit, fd: c_int) -> c_int where (fd >= FIRST_FD) {
        visit.sync(fd)
    }

    fn ftruncate64(visit, fd: c_int, len: u64) -> c_int where (fd >= FIRST_FD) {
        visit.disk().resize(fd, len)?;
        visit.changed_file(Change::Resize, fd);
        Ok(0)
    }

    fn fallocate64(visit, fd: c_int, mode: c_int, offset: u64, len: u64) -> c_int
    where (fd >= FIRST_FD) {
        visit.disk().allocate(fd, offset + len)?;
        visit.changed_file(Change::Resize, fd);
        Ok(0)
    }

    fn fstatvfs64(visit, fd: c_int, into: *mut libc::statvfs64) -> c_int where (fd >= FIRST_FD) {
        into.write_bytes(0, 1);
        (*into).f_frsize = BLOCK;
        (*into).f_bavail = visit.disk().free() / BLOCK;
        Ok(0)
    }

    fn getrlimit64(visit, resource: c_uint, into: *mut libc::rlimit64) -> c_int
    where (resource == libc::RLIMIT_NOFILE) {
        let files = visit.machine().disk.max_open_files as u64;
        into.write(libc::rlimit64 { rlim_cur: files, rlim_max: files });
        Ok(0)
    }

    fn statx(
        visit,
        fd: c_int,
        name: *const c_char,
        flags: c_int,
        mask: c_uint,
        into: *mut libc::statx,
    ) -> c_int {
        if name.is_null() {
            return Err(libc::EFAULT);
        }
        let disk = visit.disk();
        let metadata = if fd == libc::AT_FDCWD {
            disk.metadata(path(name))?
        } else if path(name).is_empty() {
            disk.metadata_of(fd)
        } else {
            let whole = format!("{}/{}", disk.file(fd).path, path(name));
            disk.metadata(&whole)?
        };
        into.write_bytes(0, 1);
        (*into).stx_mode = if metadata.is_folder { libc::S_IFDIR } else { libc::S_IFREG } as u16;
        (*into).stx_size = metadata.len;
        (*into).stx_blocks = metadata.allocated / 512;
        Ok(0)
    }

    fn mkdir(visit, name: *const c_char, mode: c_uint) -> c_int {
        visit.disk().make_folder(path(name))?;
        Ok(0)
    }

    fn rename(visit, from: *const c_char, to: *const c_char) -> c_int {
        let disk = visit.disk();
        disk.link(path(from), path(to))?;
        disk.delete(path(from))?;
        visit.changed(Change::Rename, path(to));
        Ok(0)
    }

    fn linkat(visit, at: c_int, from: *const c_char, to_at: c_int, to: *const c_char, flags: c_int)
    -> c_int {
        visit.disk().link(path(from), path(to))?;
        visit.changed(Change::Create, path(to));
        Ok(0)
    }

    fn unlink(visit, name: *const c_char) -> c_int {
        visit.disk().delete(path(name))?;
        visit.changed(Change::Delete, path(name));
        Ok(0)
    }

    // A listing's handle is its folder's descriptor.
    fn opendir(visit, name: *const c_char) -> *mut DIR {
        let fd = visit.open(path(name), libc::O_RDONLY)?;
        let disk = &mut visit.machine().disk;
        disk.file(fd).unlisted = disk.list(path(name));
        Ok(fd as usize as *mut DIR)
    }

    fn readdir64(visit, listing: *mut DIR) -> *mut c_void {
        let folder = visit.machine().disk.file(listing as c_int);
        let name = folder.unlisted.pop().ok_or(0)?;
        let entry = folder.entry.insert(Box::new(std::mem::zeroed()));
        for (letter, byte) in entry.d_name.iter_mut().zip(name.bytes()) {
            *letter = byte as c_char;
        }
        Ok((&raw mut **entry).cast())
    }

    fn dirfd(visit, listing: *mut DIR) -> c_int {
        Ok(listing as c_int)
    }

    fn closedir(visit, listing: *mut DIR) -> c_int {
        visit.disk().close(listing as c_int);
        Ok(0)
    }
}
