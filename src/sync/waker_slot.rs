//! The waker of an endpoint that only one task can poll at a time.

use std::cell::Cell;
use std::task::{Context, Waker};

#[derive(Default)]
pub(super) struct WakerSlot(Cell<Option<Waker>>);

impl WakerSlot {
    #[inline]
    pub(super) fn register(&self, cx: &Context<'_>) {
        self.0.set(Some(cx.waker().clone()));
    }

    #[inline]
    pub(super) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }

    #[inline]
    pub(super) fn clear(&self) {
        self.0.set(None);
    }
}
