//! The adapter for libuv, and a TCP echo server on it.
//!
//! The system's `libuv.so.1` is loaded at run time, so building the benchmark does not require it.
//! Each sample is a separate process, so loops and active handles are leaked instead of closed.

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::{MaybeUninit, needs_drop},
    net::TcpListener,
    os::fd::{AsFd, AsRawFd, IntoRawFd},
    pin::pin,
    ptr,
    sync::{Arc, LazyLock},
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use libloading::Library;

use super::CallbackLoop;

type Ptr = *mut c_void;
type HandleCallback = unsafe extern "C" fn(Ptr);

const UV_RUN_DEFAULT: c_int = 0;
const UV_RUN_NOWAIT: c_int = 2;
const UV_READABLE: c_int = 1;
const UV_POLL: c_int = 8;
const UV_TCP: c_int = 12;
const UV_TIMER: c_int = 13;

/// `uv_buf_t`.
#[repr(C)]
struct RawBuffer {
    base: *mut u8,
    len: usize,
}

macro_rules! declare_functions {
    ($($name:ident($($parameter:ty),*) $(-> $output:ty)?;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) $(-> $output)?,)+
        }

        fn load_functions() -> Result<Functions, libloading::Error> {
            // SAFETY: the signatures match `uv.h`, and the library is never unloaded.
            unsafe {
                let library = Box::leak(Box::new(Library::new("libuv.so.1")?));
                Ok(Functions { $($name: *library.get(stringify!($name))?,)+ })
            }
        }
    };
}

declare_functions! {
    uv_version_string() -> *const c_char;
    uv_handle_size(c_int) -> usize;
    uv_default_loop() -> Ptr;
    uv_run(Ptr, c_int) -> c_int;
    uv_stop(Ptr);
    uv_close(Ptr, HandleCallback);
    uv_timer_init(Ptr, Ptr) -> c_int;
    uv_timer_start(Ptr, HandleCallback, u64, u64) -> c_int;
    uv_timer_stop(Ptr) -> c_int;
    uv_poll_init(Ptr, Ptr, c_int) -> c_int;
    uv_poll_start(Ptr, c_int, unsafe extern "C" fn(Ptr, c_int, c_int)) -> c_int;
    uv_tcp_init(Ptr, Ptr) -> c_int;
    uv_tcp_open(Ptr, c_int) -> c_int;
    uv_listen(Ptr, c_int, unsafe extern "C" fn(Ptr, c_int)) -> c_int;
    uv_accept(Ptr, Ptr) -> c_int;
    uv_read_start(
        Ptr,
        unsafe extern "C" fn(Ptr, usize, *mut RawBuffer),
        unsafe extern "C" fn(Ptr, isize, *const RawBuffer)
    ) -> c_int;
    uv_try_write(Ptr, *const RawBuffer, c_uint) -> c_int;
}

static UV: LazyLock<Functions> = LazyLock::new(|| load_functions().unwrap());

pub fn get_version() -> Result<String, String> {
    let functions = load_functions().map_err(|error| format!("cannot load libuv.so.1: {error}"))?;
    // SAFETY: the function returns a static C string.
    Ok(unsafe { CStr::from_ptr((functions.uv_version_string)()) }.to_string_lossy().into())
}

/// Storage for a libuv handle, followed by user data. A pointer to either is a pointer to both.
#[repr(C)]
struct Handle<T, const WORD_COUNT: usize> {
    raw: MaybeUninit<[u64; WORD_COUNT]>,
    data: T,
}

/// The data is inline storage for the callback.
type TimerHandle = Handle<MaybeUninit<u64>, 19>;
type PollHandle<T> = Handle<T, 20>;
type TcpHandle = Handle<(), 31>;

impl<T, const WORD_COUNT: usize> Handle<T, WORD_COUNT> {
    fn allocate(handle_type: c_int, data: T) -> Ptr {
        // SAFETY: `uv_handle_size` accepts any value.
        let size = unsafe { (UV.uv_handle_size)(handle_type) };
        assert!(size <= 8 * WORD_COUNT, "libuv handle type {handle_type} requires {size} bytes");
        Box::into_raw(Box::new(Self { raw: MaybeUninit::uninit(), data })).cast()
    }

    /// # Safety
    ///
    /// `handle` must come from `Self::allocate`, and libuv must have finished closing it.
    unsafe extern "C" fn deallocate(handle: Ptr) {
        // SAFETY: guaranteed by the caller.
        drop(unsafe { Box::from_raw(handle.cast::<Self>()) });
    }
}

thread_local! {
    /// Stopped timer handles. A libuv program reuses a handle instead of closing it per timeout.
    static IDLE_TIMERS: RefCell<Vec<Ptr>> = const { RefCell::new(Vec::new()) };
    static IS_WOKEN: Cell<bool> = const { Cell::new(false) };
    /// The loop that must stop when the root future is woken, or null.
    static RUNNING_LOOP: Cell<Ptr> = const { Cell::new(ptr::null_mut()) };
}

/// The waker of the root future. It has an effect only on the loop's thread.
struct RootWaker;

impl Wake for RootWaker {
    fn wake(self: Arc<Self>) {
        IS_WOKEN.set(true);
        if !RUNNING_LOOP.get().is_null() {
            // SAFETY: the loop is running on this thread.
            unsafe { (UV.uv_stop)(RUNNING_LOOP.get()) };
        }
    }
}

pub struct Libuv(Ptr);

impl Libuv {
    /// Stores `callback` in a timer handle and starts it. `trampoline` must read an `F` from it.
    fn start_raw_timer<F>(
        &self,
        delay: Duration,
        period: Duration,
        callback: F,
        trampoline: HandleCallback,
    ) -> Ptr {
        const { assert!(size_of::<F>() <= 8 && align_of::<F>() <= 8 && !needs_drop::<F>()) };
        let to_millis = |duration: Duration| {
            duration.as_secs() * 1000 + u64::from(duration.subsec_nanos().div_ceil(1_000_000))
        };
        // SAFETY: the handle is initialized before use and never freed, and `F` fits in its data.
        unsafe {
            let timer = IDLE_TIMERS.with_borrow_mut(Vec::pop).unwrap_or_else(|| {
                let timer = TimerHandle::allocate(UV_TIMER, MaybeUninit::uninit());
                assert_eq!((UV.uv_timer_init)(self.0, timer), 0);
                timer
            });
            get_timer_callback::<F>(timer).write(callback);
            let status =
                (UV.uv_timer_start)(timer, trampoline, to_millis(delay), to_millis(period));
            assert_eq!(status, 0);
            timer
        }
    }
}

fn get_timer_callback<F>(timer: Ptr) -> *mut F {
    timer.wrapping_byte_add(std::mem::offset_of!(TimerHandle, data)).cast()
}

impl CallbackLoop for Libuv {
    const NAME: &str = "libuv";
    /// libuv measures delays from a cached, possibly coarse clock that is truncated to 1 ms.
    const EARLY_TOLERANCE: Duration = Duration::from_millis(2);
    type Timer = Ptr;
    type Watch = (Ptr, HandleCallback);

    fn run<T>(body: impl AsyncFnOnce(&Self) -> T) -> T {
        // SAFETY: only this thread uses libuv.
        let event_loop = Self(unsafe { (UV.uv_default_loop)() });
        let waker = Waker::from(Arc::new(RootWaker));
        let mut future = pin!(body(&event_loop));
        loop {
            IS_WOKEN.set(false);
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            RUNNING_LOOP.set(event_loop.0);
            let mode = if IS_WOKEN.get() { UV_RUN_NOWAIT } else { UV_RUN_DEFAULT };
            // SAFETY: the loop is initialized and is not already running.
            unsafe { (UV.uv_run)(event_loop.0, mode) };
            RUNNING_LOOP.set(ptr::null_mut());
        }
    }

    fn start_timer(&self, delay: Duration, callback: impl FnOnce() + 'static) -> Ptr {
        unsafe extern "C" fn fire<F: FnOnce()>(timer: Ptr) {
            // SAFETY: the handle holds an `F`, and a timer without a period fires once.
            let callback = unsafe { get_timer_callback::<F>(timer).read() };
            IDLE_TIMERS.with_borrow_mut(|timers| timers.push(timer));
            callback();
        }
        fn get_trampoline<F: FnOnce()>(_: &F) -> HandleCallback {
            fire::<F>
        }
        let trampoline = get_trampoline(&callback);
        self.start_raw_timer(delay, Duration::ZERO, callback, trampoline)
    }

    fn start_interval(&self, period: Duration, callback: impl FnMut() -> bool + 'static) {
        unsafe extern "C" fn fire<F: FnMut() -> bool>(timer: Ptr) {
            // SAFETY: the handle is initialized and holds an `F`.
            unsafe {
                if !(*get_timer_callback::<F>(timer))() {
                    (UV.uv_timer_stop)(timer);
                }
            }
        }
        fn get_trampoline<F: FnMut() -> bool>(_: &F) -> HandleCallback {
            fire::<F>
        }
        let trampoline = get_trampoline(&callback);
        self.start_raw_timer(period, period, callback, trampoline);
    }

    fn cancel_timer(&self, timer: Ptr) {
        // SAFETY: `timer` comes from `start_timer`, whose handles are never freed.
        unsafe { (UV.uv_timer_stop)(timer) };
        IDLE_TIMERS.with_borrow_mut(|timers| timers.push(timer));
    }

    fn watch_readable<T: AsFd + 'static>(
        &self,
        io: T,
        callback: impl FnMut(&T) + 'static,
    ) -> Self::Watch {
        unsafe extern "C" fn dispatch<T, F: FnMut(&T)>(handle: Ptr, status: c_int, _: c_int) {
            assert_eq!(status, 0);
            // SAFETY: `start` allocated the handle with this type, and callbacks do not nest.
            let (io, callback) = unsafe { &mut (*handle.cast::<PollHandle<(T, F)>>()).data };
            callback(io);
        }
        fn start<T: AsFd, F: FnMut(&T)>(
            raw_loop: Ptr,
            io: T,
            callback: F,
        ) -> (Ptr, HandleCallback) {
            let fd = io.as_fd().as_raw_fd();
            let handle = PollHandle::allocate(UV_POLL, (io, callback));
            // SAFETY: the handle owns `io`, which keeps `fd` open until the handle is closed.
            unsafe {
                assert_eq!((UV.uv_poll_init)(raw_loop, handle, fd), 0);
                assert_eq!((UV.uv_poll_start)(handle, UV_READABLE, dispatch::<T, F>), 0);
            }
            (handle, PollHandle::<(T, F)>::deallocate)
        }
        start(self.0, io, callback)
    }

    fn remove_watch(&self, (handle, deallocate): Self::Watch) {
        // SAFETY: `watch_readable` returned the handle together with its deallocation function.
        unsafe { (UV.uv_close)(handle, deallocate) };
    }
}

/// Runs an echo server. Like the baseline, it has one shared read buffer and no output queue.
pub fn serve_echo(listener: TcpListener) {
    const BUFFER_SIZE: usize = 64 * 1024;
    static mut BUFFER: [u8; BUFFER_SIZE] = [0; BUFFER_SIZE];

    fn create_tcp_handle() -> Ptr {
        let handle = TcpHandle::allocate(UV_TCP, ());
        // SAFETY: the allocation is large enough for a `uv_tcp_t`.
        assert_eq!(unsafe { (UV.uv_tcp_init)((UV.uv_default_loop)(), handle) }, 0);
        handle
    }

    unsafe extern "C" fn provide_buffer(_: Ptr, _: usize, buffer: *mut RawBuffer) {
        // SAFETY: `buffer` is an output parameter, and reads on one loop do not overlap.
        unsafe { buffer.write(RawBuffer { base: (&raw mut BUFFER).cast(), len: BUFFER_SIZE }) };
    }

    unsafe extern "C" fn on_read(stream: Ptr, len: isize, buffer: *const RawBuffer) {
        // SAFETY: `stream` is an open `TcpHandle`, and a positive `len` is within `buffer`.
        unsafe {
            if len < 0 {
                (UV.uv_close)(stream, TcpHandle::deallocate);
            } else if len > 0 {
                let reply = RawBuffer { base: (*buffer).base, len: len as usize };
                assert_eq!((UV.uv_try_write)(stream, &reply, 1) as isize, len);
            }
        }
    }

    unsafe extern "C" fn on_connection(server: Ptr, status: c_int) {
        assert_eq!(status, 0);
        let stream = create_tcp_handle();
        // SAFETY: both handles are initialized, and `server` has a pending connection.
        unsafe {
            assert_eq!((UV.uv_accept)(server, stream), 0);
            assert_eq!((UV.uv_read_start)(stream, provide_buffer, on_read), 0);
        }
    }

    let server = create_tcp_handle();
    // SAFETY: the handle is initialized and takes ownership of the fd.
    unsafe {
        assert_eq!((UV.uv_tcp_open)(server, listener.into_raw_fd()), 0);
        assert_eq!((UV.uv_listen)(server, c_int::MAX, on_connection), 0);
        (UV.uv_run)((UV.uv_default_loop)(), UV_RUN_DEFAULT);
    }
}
