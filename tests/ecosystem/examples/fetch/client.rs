//! Tracks libcurl's transfers, so that each can be awaited.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use curl::easy::Easy;
use curl::multi::{EasyHandle, Multi};
use futures::channel::oneshot;
use send_wrapper::SendWrapper;
use slab::Slab;

use super::glue::{self, Event};

/// Runs concurrent libcurl transfers on this thread's loop.
pub struct Client(Rc<Shared>);

struct Shared {
    transfers: RefCell<Slab<Transfer>>,
    multi: RefCell<Multi>,
}

struct Transfer {
    handle: EasyHandle,
    result_sender: Option<oneshot::Sender<Result<(), curl::Error>>>,
}

/// Removes a transfer from libcurl if its future is dropped.
struct AbortGuard<'a>(&'a Shared, usize);

impl Client {
    pub fn new() -> io::Result<Self> {
        let shared = Rc::new(Shared { transfers: RefCell::default(), multi: Multi::new().into() });
        // The curl crate requires `Send` callbacks, though only this thread calls them.
        let weak = SendWrapper::new(Rc::downgrade(&shared));
        glue::attach(&mut shared.multi.borrow_mut(), move |event| {
            if let Some(shared) = weak.upgrade() {
                shared.handle_event(event);
            }
        })?;
        Ok(Self(shared))
    }

    /// Performs a transfer, and returns the handle. Dropping the future aborts the transfer.
    pub async fn perform(&self, easy: Easy) -> io::Result<Easy> {
        let Shared { transfers, multi } = &*self.0;
        let (result_sender, result) = oneshot::channel();
        let mut handle = multi.borrow().add(easy)?;
        handle.set_token(transfers.borrow().vacant_key())?;
        let key =
            transfers.borrow_mut().insert(Transfer { handle, result_sender: Some(result_sender) });

        let abort = AbortGuard(&self.0, key);
        result.await.expect("the transfer owns the sender")?;
        std::mem::forget(abort);
        let transfer = transfers.borrow_mut().remove(key);
        Ok(multi.borrow().remove(transfer.handle)?)
    }
}

impl Shared {
    fn handle_event(&self, event: Event) {
        let multi = self.multi.borrow();
        event
            .map_or_else(|| multi.timeout(), |(fd, events)| multi.action(fd, &events))
            .expect("curl_multi_socket_action failed");
        multi.messages(|message| {
            let key = message.token().expect("every transfer has a token");
            let transfer = &mut self.transfers.borrow_mut()[key];
            if let Some(result) = message.result_for(&transfer.handle)
                && let Some(result_sender) = transfer.result_sender.take()
            {
                let _ = result_sender.send(result);
            }
        });
    }
}

impl Drop for AbortGuard<'_> {
    fn drop(&mut self) {
        self.0.transfers.borrow_mut().remove(self.1);
    }
}
