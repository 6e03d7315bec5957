//! What the server and the client share: a loop, and the check that they release all resources.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io, panic};

use futures::AsyncReadExt;
use handbell::signal::{Signal, Signals};
use handbell::{EventLoop, time};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The heap that an idle loop may keep for its next burst.
const MAX_IDLE_HEAP: usize = 1 << 20;
/// The heap that stays after the loop: signal handlers, the buffer of stdout and the like.
const MAX_RESIDUAL_HEAP: usize = 32 << 10;

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

struct CountingAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[derive(Clone, Copy, Debug)]
struct Resources {
    fds: usize,
    threads: usize,
    heap: usize,
}

impl Resources {
    fn measure() -> io::Result<Self> {
        let count = |dir| fs::read_dir(dir).map(Iterator::count);
        let (fds, threads) = (count("/proc/self/fd")? - 1, count("/proc/self/task")?);
        Ok(Self { fds, threads, heap: HEAP.load(Relaxed) })
    }

    fn is_within(self, start: Self, spare_heap: usize) -> bool {
        (self.fds, self.threads) == (start.fds, start.threads)
            && self.heap <= start.heap + spare_heap
    }
}

/// EOF on stdin is the request to shut down.
pub async fn wait_for_stdin_eof() -> io::Result<()> {
    handbell::io::stdin().read_to_end(&mut Vec::new()).await.map(drop)
}

/// Panics without calling the panic hook.
pub fn inject_panic() -> ! {
    panic::resume_unwind(Box::new("injected"))
}

pub fn allow_only_injected_failures(event_loop: &EventLoop) {
    event_loop.on_failure(|_, failure| {
        let (text, emfile) = (failure.to_string(), rustix::io::Errno::MFILE.to_string());
        // Clients reset connections, and are killed, during their handshakes.
        let is_reset = text.contains("TLS handshake failed") && text.contains("(os error");
        assert!(text.ends_with("injected") || text.ends_with(&emfile) || is_reset, "{text}");
    });
}

pub fn run_worker(
    connections: u32,
    work: impl AsyncFnOnce(u32) -> io::Result<()>,
) -> io::Result<()> {
    // The loop would catch a failed assertion, so exit the process at once.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print(info);
        std::process::exit(101)
    }));
    let current = Some(u64::from(connections) * 3 / 2 + 500);
    setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) }).map_err(
        |_| {
            io::Error::other(format!(
                "the hard limit on fds is too low for {connections} connections"
            ))
        },
    )?;

    let start = Resources::measure()?;
    let event_loop = EventLoop::new()?;
    allow_only_injected_failures(&event_loop);
    event_loop.on_signal(Signal::USR1, |_, _| {})?;
    let mut signals = Signals::new([Signal::USR1])?;
    let idle = Resources::measure()?;
    event_loop.block_on(async {
        work(connections).await?;
        signals.recv().await;
        let deadline = Instant::now() + Duration::from_secs(20);
        while !Resources::measure()?.is_within(idle, MAX_IDLE_HEAP) {
            assert!(
                Instant::now() < deadline,
                "{idle:?} became {:?}\n{}",
                Resources::measure(),
                event_loop.dump()
            );
            time::sleep(Duration::from_millis(50)).await;
        }
        io::Result::Ok(())
    })?;
    println!("idle loop: {idle:?} before, {:?} after", Resources::measure()?);
    assert_eq!(
        (event_loop.stats().tasks, event_loop.stats().timers),
        (0, 0),
        "{}",
        event_loop.dump()
    );

    drop((signals, event_loop));
    let end = Resources::measure()?;
    println!("no loop:   {start:?} before, {end:?} after");
    assert!(end.is_within(start, MAX_RESIDUAL_HEAP));
    Ok(())
}
