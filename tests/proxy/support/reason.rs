//! Keeps a panic's message, to be said again after the proxy's log. CI shows only the last lines.

use std::cell::RefCell;
use std::sync::Once;

thread_local! {
    /// Each test has a thread of its own, on which its tasks run too.
    static LAST_PANIC: RefCell<String> = const { RefCell::new(String::new()) };
}

pub fn keep_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            LAST_PANIC.set(panic.to_string());
            print(panic);
        }));
    });
}

pub fn last_panic() -> String {
    LAST_PANIC.with_borrow(String::clone)
}
