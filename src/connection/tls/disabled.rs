//! Uninhabited counterparts of the types in `session`.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use bytes::BytesMut;

use crate::connection::transport::Received;

#[derive(Clone, Debug)]
pub(crate) enum TlsConfig {}

pub(crate) enum TlsSession {}

impl TlsSession {
    pub(in crate::connection) fn new(config: &TlsConfig) -> io::Result<Self> {
        match *config {}
    }

    pub(in crate::connection) fn receive(
        &mut self,
        _: BorrowedFd<'_>,
        _: &mut BytesMut,
    ) -> io::Result<Received> {
        match *self {}
    }

    pub(crate) fn send(&mut self, _: BorrowedFd<'_>, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn flush(&mut self, _: BorrowedFd<'_>) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn queue_close_notify(&mut self) {
        match *self {}
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub(crate) fn has_pending_records(&self) -> bool {
        match *self {}
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        match *self {}
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        match *self {}
    }

    pub(crate) fn close_notify_bytes(&self) -> u64 {
        match *self {}
    }
}
