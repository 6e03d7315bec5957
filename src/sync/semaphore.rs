//! A counting semaphore and its permits.

use std::marker::PhantomData;
use std::rc::Rc;
use std::{fmt, mem, ptr};

use super::permit_pool::{MAX_PERMITS, PermitPool};
use super::{AcquireError, NotSend, TryAcquireError};

/// A counting semaphore.
///
/// Requests are served in order, so a request for many permits delays later, smaller ones.
///
/// ```
/// use std::rc::Rc;
///
/// use handbell::sync::Semaphore;
///
/// handbell::block_on(async {
///     let semaphore = Rc::new(Semaphore::new(2));
///     for _ in 0..10 {
///         let permit = Rc::clone(&semaphore).acquire_owned().await.unwrap();
///         handbell::spawn(async move {
///             // At most two tasks are here at a time.
///             drop(permit);
///         });
///     }
///     let _all = semaphore.acquire_many(2).await.unwrap();
/// });
/// ```
///
/// # Cancel safety
///
/// Dropping the future of an `acquire` method releases the permits that were assigned to it, and
/// loses its position in the queue.
pub struct Semaphore {
    pool: PermitPool,
    not_send: NotSend,
}

impl Semaphore {
    /// The largest number of permits that can be available.
    pub const MAX_PERMITS: usize = MAX_PERMITS;

    /// Creates a semaphore with `permits` available permits.
    ///
    /// # Panics
    ///
    /// If `permits` exceeds [`MAX_PERMITS`](Self::MAX_PERMITS).
    #[track_caller]
    pub fn new(permits: usize) -> Self {
        assert!(permits <= MAX_PERMITS, "permits must be at most {MAX_PERMITS}, got {permits}");
        Self { pool: PermitPool::new(permits), not_send: PhantomData }
    }

    /// The number of permits that can be acquired without waiting.
    pub fn available_permits(&self) -> usize {
        self.pool.available_permits()
    }

    /// Adds `count` permits.
    ///
    /// # Panics
    ///
    /// If more than [`MAX_PERMITS`](Self::MAX_PERMITS) would be available.
    #[track_caller]
    pub fn add_permits(&self, count: usize) {
        let available = self.available_permits();
        assert!(
            available.saturating_add(count) <= MAX_PERMITS,
            "cannot add {count} permits to {available}: the maximum is {MAX_PERMITS}"
        );
        self.pool.release(count);
    }

    /// Removes up to `count` available permits, and returns how many were removed.
    pub fn forget_permits(&self, count: usize) -> usize {
        self.pool.take_available(count)
    }

    /// Waits for one permit.
    ///
    /// # Errors
    ///
    /// If the semaphore is closed.
    #[inline]
    pub fn acquire(&self) -> impl Future<Output = Result<SemaphorePermit<'_>, AcquireError>> {
        self.acquire_many(1)
    }

    /// Waits for `count` permits.
    ///
    /// # Errors
    ///
    /// If the semaphore is closed.
    #[inline]
    pub async fn acquire_many(&self, count: u32) -> Result<SemaphorePermit<'_>, AcquireError> {
        self.pool.acquire(count as usize).await?;
        Ok(SemaphorePermit { semaphore: self, count: count as usize })
    }

    /// Acquires one permit without waiting.
    ///
    /// # Errors
    ///
    /// If the semaphore is closed, or no permit is available.
    #[inline]
    pub fn try_acquire(&self) -> Result<SemaphorePermit<'_>, TryAcquireError> {
        self.try_acquire_many(1)
    }

    /// Acquires `count` permits without waiting.
    ///
    /// # Errors
    ///
    /// If the semaphore is closed, or fewer than `count` permits are available.
    #[inline]
    pub fn try_acquire_many(&self, count: u32) -> Result<SemaphorePermit<'_>, TryAcquireError> {
        self.pool.try_acquire(count as usize)?;
        Ok(SemaphorePermit { semaphore: self, count: count as usize })
    }

    /// Like [`acquire`](Self::acquire), but the permit can move into a task or a callback.
    pub async fn acquire_owned(self: Rc<Self>) -> Result<OwnedSemaphorePermit, AcquireError> {
        self.acquire_many_owned(1).await
    }

    /// Like [`acquire_many`](Self::acquire_many), with an owned permit.
    pub async fn acquire_many_owned(
        self: Rc<Self>,
        count: u32,
    ) -> Result<OwnedSemaphorePermit, AcquireError> {
        self.pool.acquire(count as usize).await?;
        Ok(OwnedSemaphorePermit { semaphore: self, count: count as usize })
    }

    /// Like [`try_acquire`](Self::try_acquire), with an owned permit.
    pub fn try_acquire_owned(self: Rc<Self>) -> Result<OwnedSemaphorePermit, TryAcquireError> {
        self.try_acquire_many_owned(1)
    }

    /// Like [`try_acquire_many`](Self::try_acquire_many), with an owned permit.
    pub fn try_acquire_many_owned(
        self: Rc<Self>,
        count: u32,
    ) -> Result<OwnedSemaphorePermit, TryAcquireError> {
        self.pool.try_acquire(count as usize)?;
        Ok(OwnedSemaphorePermit { semaphore: self, count: count as usize })
    }

    /// Fails all pending and future requests. Permits that were acquired stay valid.
    pub fn close(&self) {
        self.pool.close();
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("available_permits", &self.available_permits())
            .field("closed", &self.is_closed())
            .finish()
    }
}

/// Permits of a borrowed [`Semaphore`], which are released on drop.
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
#[clippy::has_significant_drop]
pub struct SemaphorePermit<'a> {
    semaphore: &'a Semaphore,
    count: usize,
}

impl<'a> SemaphorePermit<'a> {
    /// Drops the permits without releasing them, which reduces the semaphore's total.
    pub fn forget(mut self) {
        self.count = 0;
    }

    /// Moves the permits of `other` into `self`.
    ///
    /// # Panics
    ///
    /// If `other` is from a different semaphore.
    #[track_caller]
    pub fn merge(&mut self, mut other: Self) {
        assert_same_semaphore(self.semaphore, other.semaphore);
        self.count += mem::take(&mut other.count);
    }

    /// Moves `count` permits into a new value. `None` if `self` holds fewer.
    pub fn split(&mut self, count: usize) -> Option<Self> {
        self.count = self.count.checked_sub(count)?;
        Some(Self { semaphore: self.semaphore, count })
    }

    /// The semaphore that the permits are from.
    pub fn semaphore(&self) -> &'a Semaphore {
        self.semaphore
    }

    /// The number of permits held.
    pub fn num_permits(&self) -> usize {
        self.count
    }
}

impl Drop for SemaphorePermit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.semaphore.pool.release(self.count);
    }
}

/// Permits of an `Rc<Semaphore>`, which are released on drop.
#[derive(Debug)]
#[must_use = "dropping a permit releases it"]
#[clippy::has_significant_drop]
pub struct OwnedSemaphorePermit {
    semaphore: Rc<Semaphore>,
    count: usize,
}

impl OwnedSemaphorePermit {
    /// Drops the permits without releasing them, which reduces the semaphore's total.
    pub fn forget(mut self) {
        self.count = 0;
    }

    /// Moves the permits of `other` into `self`.
    ///
    /// # Panics
    ///
    /// If `other` is from a different semaphore.
    #[track_caller]
    pub fn merge(&mut self, mut other: Self) {
        assert_same_semaphore(&self.semaphore, &other.semaphore);
        self.count += mem::take(&mut other.count);
    }

    /// Moves `count` permits into a new value. `None` if `self` holds fewer.
    pub fn split(&mut self, count: usize) -> Option<Self> {
        self.count = self.count.checked_sub(count)?;
        Some(Self { semaphore: Rc::clone(&self.semaphore), count })
    }

    /// The semaphore that the permits are from.
    pub fn semaphore(&self) -> &Rc<Semaphore> {
        &self.semaphore
    }

    /// The number of permits held.
    pub fn num_permits(&self) -> usize {
        self.count
    }
}

impl Drop for OwnedSemaphorePermit {
    #[inline]
    fn drop(&mut self) {
        self.semaphore.pool.release(self.count);
    }
}

#[track_caller]
fn assert_same_semaphore(left: &Semaphore, right: &Semaphore) {
    assert!(ptr::eq(left, right), "cannot merge permits from different semaphores");
}
