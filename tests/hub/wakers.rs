//! An application's waker, which runs on the client's thread, cannot silence a `Stop`.

use std::sync::{Arc, Mutex, mpsc};
use std::task::{Wake, Waker};

use flowhub::client::embed::poll_once;
use flowhub::{Drive, Qos, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE};
use futures_lite::future::block_on;

use crate::next_text;

/// Says that it was woken, and then does as it is told: it panics, or blocks until told.
struct Rogue {
    woken: mpsc::Sender<()>,
    must_panic: Mutex<mpsc::Receiver<()>>,
}

impl Wake for Rogue {
    fn wake(self: Arc<Self>) {
        self.woken.send(()).unwrap();
        assert!(self.must_panic.lock().unwrap().recv().is_err(), "the waker panics, as planned");
    }
}

#[test]
fn a_stop_comes_while_a_waker_blocks_and_the_client_outlives_its_panic() {
    let hub = HubProcess::start(&[]);
    let robot = hub.client("amr", Role::Robot);
    let (commands, news) = (robot.commands("cmd_vel").unwrap(), robot.subscribe("news").unwrap());
    let publisher = robot.publisher("news", Qos::reliable()).unwrap();
    let ((woken, was_woken), (panic, must_panic)) = (mpsc::channel(), mpsc::channel());
    let waker = Waker::from(Arc::new(Rogue { woken, must_panic: Mutex::new(must_panic) }));
    assert!(poll_once(&waker, news.recv_async()).is_none());
    publisher.publish("first").unwrap();
    was_woken.recv_timeout(PATIENCE).unwrap();

    let (stopped, has_stopped) = mpsc::channel();
    std::thread::spawn(move || {
        let drives = [commands.recv(), commands.recv(), block_on(commands.recv_async())];
        stopped.send(drives.iter().all(|drive| matches!(drive, Drive::Stop(_))))
    });
    assert_eq!(has_stopped.recv_timeout(PATIENCE), Ok(true));

    panic.send(()).unwrap();
    publisher.publish("second").unwrap();
    assert_eq!([next_text(&news), next_text(&news)], ["first", "second"]);
}
