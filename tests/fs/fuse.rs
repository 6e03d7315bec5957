//! A FUSE filesystem that the loop itself serves, so that any blocking call on the loop deadlocks.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use futures::{AsyncReadExt, AsyncSeekExt};
use handbell::fs::{self, File};
use handbell::task::unblock;
use handbell::{Channel, spawn};

use crate::common::run_in_subprocess;
use crate::run_test;

const CONTENTS: &[u8] = b"served by the loop";

/// Mounts in a private namespace, which ends with the process.
fn mount_filesystem(directory: &Path) -> io::Result<std::fs::File> {
    let check = |status| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let target = CString::new(directory.as_os_str().as_bytes())?;
    let device = std::fs::File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0\0", device.as_raw_fd());
    let (fuse, private) = (c"fuse".as_ptr(), libc::MS_REC | libc::MS_PRIVATE);
    // SAFETY: each pointer is null or a NUL-terminated string that outlives the call.
    unsafe {
        check(libc::unshare(libc::CLONE_NEWNS))?;
        check(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()))?;
        check(libc::mount(fuse, target.as_ptr(), fuse, 0, options.as_ptr().cast()))?;
    }
    Ok(device)
}

/// Returns the body of the reply. Every name is the same file, with a cacheable directory entry.
fn handle_request(opcode: u32, body: &[u8]) -> Option<Vec<u8>> {
    let encode = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    // `fuse_attr`: the inode, the size, and then the mode and the link count as half words.
    let mode = u64::from(libc::S_IFREG | 0o444) << 32;
    let attributes = encode(&[2, CONTENTS.len() as u64, 0, 0, 0, 0, 0, mode, 1, 0, 0]);
    Some(match opcode {
        // LOOKUP and GETATTR. The attributes expire at once.
        1 => [encode(&[2, 0, 3600, 0, 0]), attributes].concat(),
        3 => [encode(&[0, 0]), attributes].concat(),
        // OPEN and READ.
        14 => encode(&[0, 0]),
        15 => CONTENTS.get(usize::from(body[8])..).unwrap_or_default().to_vec(),
        // STATFS, RELEASE and FLUSH.
        17 => encode(&[0; 10]),
        18 | 25 => Vec::new(),
        // INIT, with protocol version 7.22.
        26 => encode(&[7 | 22 << 32, 0, 4096 << 32]),
        _ => return None,
    })
}

async fn serve_requests(device: Channel<std::fs::File>) -> io::Result<()> {
    let mut request = vec![0; 1 << 16];
    loop {
        device.read_with(|mut device| io::Read::read(&mut device, &mut request)).await?;
        let opcode = u32::from_le_bytes(request[4..8].try_into().unwrap());
        let body = handle_request(opcode, &request[40..]);
        let status = if body.is_some() { 0 } else { -libc::ENOSYS };
        let body = body.unwrap_or_default();
        let len = 16 + body.len() as u32;
        let reply =
            [&len.to_le_bytes()[..], &status.to_le_bytes(), &request[8..16], &body].concat();
        // A request that takes no reply, such as FORGET, gives `ENOENT`.
        let _ = device.try_write(&reply);
    }
}

#[test]
fn no_operation_on_a_fuse_mount_blocks_the_loop() {
    run_in_subprocess(|| {
        run_test(async |directory| {
            match mount_filesystem(directory) {
                Ok(device) => drop(spawn(serve_requests(Channel::new(device)?))),
                Err(error) => {
                    eprintln!("skipped: cannot mount a FUSE filesystem: {error}");
                    return Ok(());
                }
            }
            // This records the mount around the FUSE mount as local.
            File::open(std::env::current_exe()?).await?;
            let (absolute, working_directory) = (directory.join("file"), directory.to_owned());
            unblock(|| std::env::set_current_dir(working_directory)).await?;
            // After the first round, the path and the data are in the kernel's caches.
            for path in [&absolute, Path::new("file")].repeat(3) {
                assert_eq!(fs::read(path).await?, CONTENTS);
                let (mut file, mut bytes) = (File::open(path).await?, Vec::new());
                assert_eq!(file.read_at(&mut [0; 64], 0).await?, CONTENTS.len());
                file.seek(io::SeekFrom::End(-4)).await?;
                file.read_to_end(&mut bytes).await?;
                assert_eq!(bytes, b"loop");
            }
            let target = CString::new(directory.as_os_str().as_bytes())?;
            // SAFETY: `target` is NUL-terminated and outlives the call.
            let unmount = move || unsafe {
                libc::umount2(target.as_ptr(), libc::MNT_FORCE | libc::MNT_DETACH)
            };
            assert_eq!(unblock(unmount).await, 0);
            Ok(())
        });
    });
}
