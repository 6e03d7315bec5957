//! Broadcasts each message to all members.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use handbell::EventLoop;
use handbell::tcp::{Buffer, CloseCause, Connection, ConnectionId, Handler, TcpServer};

use crate::frame;

type Room = Rc<RefCell<HashMap<ConnectionId, Connection>>>;

struct Member(Room);

impl Handler for Member {
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        println!("{} has joined", conn.peer_addr());
        self.0.borrow_mut().insert(conn.id(), conn.clone());
        Ok(())
    }

    fn on_message(&mut self, _: &Connection, input: &mut Buffer) -> io::Result<()> {
        while let Some(frame) = frame::take(input)? {
            // A send to a member that is closing or over its output limit must not fail the sender.
            self.0.borrow_mut().retain(|_, member| member.send_bytes(frame.clone()).is_ok());
        }
        Ok(())
    }

    fn on_close(&mut self, conn: &Connection, cause: CloseCause) {
        println!("{} has left: {cause}", conn.peer_addr());
        self.0.borrow_mut().remove(&conn.id());
    }
}

pub fn run(addr: &str) -> io::Result<()> {
    let (event_loop, room) = (EventLoop::new()?, Room::default());
    let server = TcpServer::bind(addr)?.serve(move || Member(Rc::clone(&room)))?;
    println!("listening on {}", server.local_addr());
    event_loop.run()
}
