//! `openat2(RESOLVE_CACHED)` and `preadv2(RWF_NOWAIT)`.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{AtFlags, CWD, FileType, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::path::Arg;
use rustix::time::{ClockId, clock_gettime};

use super::{CachedFile, ReadMode};

/// `STATX_MNT_ID_UNIQUE`, since Linux 6.8.
const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// Closing a file up to this size frees or flushes too few blocks to stall a loop.
const MAX_CHEAP_CLOSE_SIZE: u64 = 1 << 20;

/// `OPENAT2_REGULAR`: fails with `EFTYPE`, before the open, unless the path is a regular file.
const OPEN_REGULAR: u64 = 1 << 32;
const EFTYPE: Errno = Errno::from_raw_os_error(134);

/// `O_NONBLOCK` avoids waiting for the holder of a lease.
const READ_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

/// The `MountKey` of `/`. Zero until the kernel is known to support `OPEN_REGULAR`.
static ROOT_MOUNT: AtomicU64 = AtomicU64::new(0);

/// Opens `path` if that cannot block. `None` means that the caller must use a blocking open, which
/// also reports every error but `ENOENT`.
///
/// `O_NONBLOCK` is not enough: FUSE and NFS ignore it, and opening a FIFO or a device has side
/// effects. The file's type and mount must be known before the open.
pub(crate) fn open_cached(path: &Path) -> io::Result<Option<CachedFile>> {
    let result = match open_within_mount(path) {
        Err(Errno::XDEV) => open_after_probe(path),
        result => result,
    };
    match result {
        Ok(fd) => Ok(get_local_file_status(&fd).map(|(mode, size)| CachedFile {
            file: fd.into(),
            mode,
            size,
        })),
        Err(Errno::NOENT) => Err(Errno::NOENT.into()),
        Err(_) => Ok(None),
    }
}

/// Opens with one system call. `EXDEV` unless the kernel supports that, and all of `path` is on
/// the local mount where its resolution starts.
fn open_within_mount(path: &Path) -> Result<OwnedFd, Errno> {
    let start_mount = match ROOT_MOUNT.load(Relaxed) {
        0 => None,
        key if path.is_absolute() => Some(MountKey(key)),
        _ => stat_cached(CWD).as_ref().and_then(MountKey::new),
    };
    start_mount.and_then(MountKey::load_local_mode).ok_or(Errno::XDEV)?;
    open_if_resolved(path, u64::from(READ_FLAGS.bits()) | OPEN_REGULAR, ResolveFlags::NO_XDEV)
}

/// Checks the file through `O_PATH`, which does not call the file's `open`, and then opens it.
fn open_after_probe(path: &Path) -> Result<OwnedFd, Errno> {
    let open = |flags: OFlags| open_if_resolved(path, flags.bits().into(), ResolveFlags::empty());
    get_local_file_status(open(OFlags::PATH)?).ok_or(Errno::AGAIN)?;
    open(READ_FLAGS)
}

/// `openat2` with `RESOLVE_CACHED`. rustix's wrapper takes only 32 bits of `flags`.
#[expect(unsafe_code)]
fn open_if_resolved(path: &Path, flags: u64, resolve: ResolveFlags) -> Result<OwnedFd, Errno> {
    // `struct open_how`: flags, mode and resolve.
    let how =
        [flags | u64::from(OFlags::CLOEXEC.bits()), 0, (resolve | ResolveFlags::CACHED).bits()];
    path.into_with_c_str(|path| {
        // SAFETY: both pointers are valid for the call, and the returned fd has no other owner.
        unsafe {
            let size = size_of_val(&how);
            match libc::syscall(
                libc::SYS_openat2,
                libc::AT_FDCWD,
                path.as_ptr(),
                &raw const how,
                size,
            ) {
                -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
                fd => Ok(OwnedFd::from_raw_fd(fd as RawFd)),
            }
        }
    })
}

/// The read mode and size of a regular file on a mount that is known to be local.
fn get_local_file_status(fd: impl AsFd) -> Option<(ReadMode, u64)> {
    let status = stat_regular_file(fd)?;
    Some((MountKey::new(&status)?.load_local_mode()?, status.stx_size))
}

fn stat_regular_file(fd: impl AsFd) -> Option<Statx> {
    stat_cached(fd).filter(|status| FileType::from_raw_mode(status.stx_mode.into()).is_file())
}

/// Returns cached attributes, so a network or FUSE filesystem sends no request.
fn stat_cached(fd: impl AsFd) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let mask = StatxFlags::TYPE | StatxFlags::SIZE | StatxFlags::NLINK | MNT_ID_UNIQUE;
    rustix::fs::statx(fd, c"", flags, mask).ok()
}

/// Classifies `file`, and records the class of its mount for `open_cached`. It may block.
pub(crate) fn detect_read_mode(file: &File) -> ReadMode {
    let Some(key) = stat_regular_file(file).as_ref().and_then(MountKey::new) else {
        return ReadMode::Blocking;
    };
    let mode = key.load_mode().unwrap_or_else(|| {
        let mode = detect_filesystem_mode(file);
        key.store_mode(mode);
        mode
    });
    // A direct read waits for the device even with `RWF_NOWAIT`.
    match rustix::fs::fcntl_getfl(file) {
        Ok(flags) if !flags.contains(OFlags::DIRECT) => mode,
        _ => ReadMode::Blocking,
    }
}

fn detect_filesystem_mode(file: &File) -> ReadMode {
    const BTRFS: u32 = 0x9123_683e;
    const EXT4: u32 = 0xef53;
    const F2FS: u32 = 0xf2f5_2010;
    const TMPFS: u32 = 0x0102_1994;
    const XFS: u32 = 0x5846_5342;

    // `RESOLVE_CACHED` implies Linux 5.12. In 5.9 and 5.10, `RWF_NOWAIT` can report a false EOF.
    let open_root = |flags| open_if_resolved(Path::new("/"), flags, ResolveFlags::empty());
    let root = open_root(OFlags::PATH.bits().into());
    if !matches!(root, Ok(_) | Err(Errno::AGAIN)) {
        return ReadMode::Blocking;
    }
    // A new root, after `chroot` or `unshare`, is usually a new mount, which leads here again.
    if open_root(OPEN_REGULAR).err() == Some(EFTYPE)
        && let Some(key) = root.ok().and_then(stat_cached).as_ref().and_then(MountKey::new)
    {
        ROOT_MOUNT.store(key.0, Relaxed);
    }
    match rustix::fs::fstatfs(file).map(|status| status.f_type as u32) {
        Ok(BTRFS | EXT4 | F2FS | XFS) => ReadMode::PageCache,
        Ok(TMPFS) => ReadMode::Memory,
        _ => ReadMode::Blocking,
    }
}

/// Reads cached data at `offset`, or at the file position. `None` means that the caller must use a
/// blocking read, which also reports every error.
#[inline]
pub(crate) fn read_cached(
    file: &File,
    mode: ReadMode,
    buf: &mut [u8],
    offset: Option<u64>,
) -> Option<usize> {
    let flags = match mode {
        ReadMode::Blocking => return None,
        ReadMode::PageCache => ReadWriteFlags::NOWAIT,
        ReadMode::Memory => ReadWriteFlags::empty(),
    };
    // An offset of -1 selects the file position.
    rustix::io::preadv2(file, &mut [IoSliceMut::new(buf)], offset.unwrap_or(u64::MAX), flags).ok()
}

/// Whether closing a local file is quick. The last close of an unlinked file frees its blocks, and
/// ext4 and XFS start writeback when a file that was truncated and rewritten is closed.
pub(crate) fn is_close_cheap(file: &File, was_written: bool) -> bool {
    stat_regular_file(file).is_some_and(|status| {
        status.stx_size <= MAX_CHEAP_CLOSE_SIZE || (status.stx_nlink > 0 && !was_written)
    })
}

/// Identifies a mount in a direct-mapped cache of read modes. The cache exists because `fstatfs`
/// blocks on the very filesystems that it would detect. It has no lock, so it survives `fork`.
#[derive(Clone, Copy)]
struct MountKey(u64);

impl MountKey {
    const MODES: [ReadMode; 3] = [ReadMode::Blocking, ReadMode::PageCache, ReadMode::Memory];
    const MODE_BITS: u32 = 2;

    fn new(status: &Statx) -> Option<Self> {
        let mask = StatxFlags::from_bits_retain(status.stx_mask);
        if mask.contains(MNT_ID_UNIQUE) {
            return Some(Self(status.stx_mnt_id));
        }
        // Older kernels reuse the id after an unmount, so the key expires every second.
        let seconds = clock_gettime(ClockId::MonotonicCoarse).tv_sec as u64;
        mask.contains(StatxFlags::MNT_ID).then_some(Self((seconds + 1) << 32 | status.stx_mnt_id))
    }

    /// The slot holds the key, followed by an index into `MODES`.
    fn get_slot(self) -> &'static AtomicU64 {
        static SLOTS: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];
        &SLOTS[self.0 as usize % SLOTS.len()]
    }

    fn load_mode(self) -> Option<ReadMode> {
        let index = self.get_slot().load(Relaxed) ^ (self.0 << Self::MODE_BITS);
        Self::MODES.get(index as usize).copied()
    }

    fn load_local_mode(self) -> Option<ReadMode> {
        self.load_mode().filter(|mode| *mode != ReadMode::Blocking)
    }

    fn store_mode(self, mode: ReadMode) {
        self.get_slot().store(self.0 << Self::MODE_BITS | mode as u64, Relaxed);
    }
}
