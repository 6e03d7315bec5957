//! A list of callbacks that run before or after the loop's wait.

use std::cell::RefCell;

use super::{EventLoop, Kind};
use crate::util::SourceLocation;

type Hook = (SourceLocation, Box<dyn FnMut(&EventLoop)>);

#[derive(Default)]
pub(super) struct Hooks(RefCell<Vec<Hook>>);

impl Hooks {
    pub(super) fn push(&self, location: SourceLocation, f: impl FnMut(&EventLoop) + 'static) {
        self.0.borrow_mut().push((location, Box::new(f)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Runs each hook, and removes those that panic. Returns whether there were any.
    #[inline]
    pub(super) fn run(&self, event_loop: &EventLoop) -> bool {
        if self.is_empty() {
            return false;
        }
        let (mut hooks, supervisor) = (self.0.take(), event_loop.supervisor());
        let panics = |(location, hook): &mut Hook| {
            supervisor.run_callback(Kind::Hook, location, || hook(event_loop)).is_none()
        };
        event_loop.run_in_callback_context(|| {
            for (location, hook) in hooks.extract_if(.., panics) {
                supervisor.drop_user_value(Kind::Hook, location, hook);
            }
        });
        hooks.append(&mut self.0.borrow_mut());
        self.0.replace(hooks);
        true
    }

    /// Returns whether there were any.
    pub(super) fn drop_all(&self, event_loop: &EventLoop) -> bool {
        let hooks = self.0.take();
        let had_hooks = !hooks.is_empty();
        for (location, hook) in hooks {
            event_loop.supervisor().drop_user_value(Kind::Hook, location, hook);
        }
        had_hooks
    }
}
