//! The commands that other threads have queued for a connection.
//!
//! One lock orders sends, calls and close requests. The loop closes the mailbox and takes its
//! output in one step, so each send is either refused or written before the FIN.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::Connection;
use super::output::Output;
use super::state::State;
use crate::util::{SyncEvent, lock};

pub(super) type RemoteCall = Box<dyn FnOnce(&Connection) + Send>;

#[derive(Default)]
pub(super) struct Mailbox {
    commands: Mutex<Commands>,
    /// The length, the cost and the largest send of the connection's own queue.
    queued_bytes: AtomicU64,
    queue_cost: AtomicUsize,
    largest_send: AtomicUsize,
    drained: SyncEvent,
}

#[derive(Default)]
pub(super) struct Commands {
    /// The commands that the loop can apply now.
    ready: Batch,
    /// Each pending call, with the commands that followed it. The call is `None` while it runs.
    deferred: VecDeque<(Option<RemoteCall>, Batch)>,
    /// The length and the cost of the output in all batches, and its largest send.
    output_bytes: u64,
    output_cost: usize,
    largest_send: usize,
    /// Sends are refused.
    is_closed: bool,
    /// The connection has ended, so calls are dropped.
    is_detached: bool,
    has_lost_output: bool,
    /// A call to apply `ready` is queued on the loop.
    is_loop_notified: bool,
    reply_handle_count: usize,
    /// The connection waits for `reply_handle_count` to reach zero.
    is_awaiting_replies: bool,
}

#[derive(Default)]
struct Batch {
    output: Output,
    request: Option<CloseRequest>,
}

/// A greater request overrides a lesser one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CloseRequest {
    Shutdown,
    Close,
    Abort,
    OutputLimit,
}

impl Mailbox {
    pub(super) fn lock(&self) -> MutexGuard<'_, Commands> {
        lock(&self.commands)
    }

    pub(super) fn get_queued_bytes(&self, commands: &Commands) -> u64 {
        commands.output_bytes + self.queued_bytes.load(Relaxed)
    }

    /// The cost that counts toward the output limit, in the mailbox and the queue together.
    pub(super) fn get_backlog(&self, commands: &Commands) -> usize {
        let largest_send = commands.largest_send.max(self.largest_send.load(Relaxed));
        (commands.output_cost + self.queue_cost.load(Relaxed)).saturating_sub(largest_send)
    }

    /// Waits until no output is queued. Returns false if any was lost.
    pub(super) async fn wait_until_drained(&self) -> bool {
        let check = || {
            let commands = self.lock();
            (self.get_queued_bytes(&commands) == 0).then_some(!commands.has_lost_output)
        };
        self.drained.wait_for(check).await
    }

    pub(super) fn notify_drained(&self) {
        self.drained.notify_all();
    }

    /// Drops the pending calls of a connection that has ended.
    pub(super) fn detach(&self) {
        let mut commands = self.lock();
        commands.is_detached = true;
        let deferred = mem::take(&mut commands.deferred);
        drop(commands);
        self.notify_drained();
        drop(deferred);
    }
}

impl State {
    /// Makes the size of the output queue visible to other threads.
    #[inline]
    pub(super) fn publish_queue_size(&self) {
        let Some(mailbox) = self.mailbox() else { return };
        if self.writer.has_lost_output() {
            mailbox.lock().has_lost_output = true;
        }
        self.store_queue_size(mailbox);
    }

    pub(super) fn store_queue_size(&self, mailbox: &Mailbox) {
        let output = self.output.as_deref();
        mailbox.queued_bytes.store(self.queued_bytes(), Relaxed);
        mailbox.queue_cost.store(output.map_or(0, Output::cost), Relaxed);
        mailbox.largest_send.store(output.map_or(0, Output::largest_send), Relaxed);
    }

    /// Creates a mailbox that reflects this state.
    pub(super) fn create_mailbox(&self) -> Mailbox {
        let commands = Commands {
            is_closed: !self.writer.is_open(),
            is_detached: self.is_closed(),
            has_lost_output: self.writer.has_lost_output(),
            ..Commands::default()
        };
        let mailbox = Mailbox { commands: Mutex::new(commands), ..Mailbox::default() };
        self.store_queue_size(&mailbox);
        mailbox
    }
}

impl Commands {
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(super) fn is_detached(&self) -> bool {
        self.is_detached
    }

    fn last_batch(&mut self) -> &mut Batch {
        self.deferred.back_mut().map_or(&mut self.ready, |(_, batch)| batch)
    }

    pub(super) fn push_output(&mut self, push: impl FnOnce(&mut Output)) {
        let output = &mut self.last_batch().output;
        let (old_len, old_cost) = (output.len(), output.cost());
        push(output);
        let (len, cost) = (output.len() - old_len, output.cost() - old_cost);
        self.output_bytes += len;
        self.output_cost += cost;
        self.largest_send = self.largest_send.max(cost);
    }

    pub(super) fn push_request(&mut self, request: CloseRequest) {
        self.is_closed = true;
        let batch = self.last_batch();
        batch.request = batch.request.max(Some(request));
    }

    pub(super) fn push_call(&mut self, call: RemoteCall) {
        self.deferred.push_back((Some(call), Batch::default()));
    }

    /// Takes the oldest call. `finish_call` must follow it.
    pub(super) fn start_call(&mut self) -> Option<RemoteCall> {
        self.deferred.front_mut()?.0.take()
    }

    /// Makes the commands that followed the oldest call ready. The previous batch has been applied,
    /// and no output was added to it while a call was pending.
    pub(super) fn finish_call(&mut self) {
        if let Some((_, batch)) = self.deferred.pop_front() {
            self.ready = Batch { request: batch.request.max(self.ready.request), ..batch };
        }
    }

    /// Passes the ready output to `append`, and returns the request that follows it. With `close`,
    /// it passes all output, and refuses further sends.
    pub(super) fn take_output(
        &mut self,
        close: bool,
        mut append: impl FnMut(Output),
    ) -> Option<CloseRequest> {
        self.is_closed |= close;
        let deferred = self.deferred.iter_mut().map(|(_, batch)| batch).take_while(|_| close);
        for batch in [&mut self.ready].into_iter().chain(deferred) {
            if batch.output.len() > 0 {
                self.output_bytes -= batch.output.len();
                self.output_cost -= batch.output.cost();
                append(mem::take(&mut batch.output));
            }
        }
        if self.output_bytes == 0 {
            self.largest_send = 0;
        }
        self.ready.request.take_if(|_| !close)
    }

    /// Sets whether a notification is queued on the loop, and returns the previous value.
    pub(super) fn replace_loop_notified(&mut self, is_notified: bool) -> bool {
        mem::replace(&mut self.is_loop_notified, is_notified)
    }

    pub(super) fn add_reply_handle(&mut self) {
        self.reply_handle_count += 1;
    }

    /// Returns true if the loop must be notified.
    pub(super) fn remove_reply_handle(&mut self) -> bool {
        self.reply_handle_count -= 1;
        self.reply_handle_count == 0 && self.is_awaiting_replies
    }

    /// Whether another thread may still reply. If so, the loop is notified when that changes.
    pub(super) fn expects_reply(&mut self) -> bool {
        self.is_awaiting_replies = true;
        self.reply_handle_count > 0 || self.output_bytes > 0 || !self.deferred.is_empty()
    }
}
