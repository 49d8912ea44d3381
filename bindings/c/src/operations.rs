//! Calling and serving Operations. Parameters and results cross as JSON text, or in a `flowhub_body`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use flowhub::client::embed::ProcessBound;
use flowhub::{
    Body, Call, CallUpdate, CallerState, CallerWatch, Error, Refusal, RefusalCode, Request,
    ServeMode, Service,
};

use crate::body::{self, flowhub_body};
use crate::boundary::{
    Backed, Backing, boxed, bytes, guard, guard_or, produce, release, required, text,
};
use crate::client::{client_of, flowhub_client};
use crate::qos::Numbering;
use crate::status::{Failure, Outcome, c_string, flowhub_status};
use crate::waiting::{Pollable, finish};

/// How a server stands to the other servers of its Operation.
#[repr(C)]
pub enum flowhub_serve_mode {
    /// It gets all the calls.
    FLOWHUB_SERVE_SOLE = 0,
    /// Each call goes to one of the servers that have this mode.
    FLOWHUB_SERVE_SHARED = 1,
    /// It gets calls only while no other mode's server, and no earlier standby, is within reach.
    FLOWHUB_SERVE_STANDBY = 2,
}

static SERVE_MODES: Numbering<ServeMode> = Numbering(
    "flowhub_serve_mode",
    &[
        (flowhub_serve_mode::FLOWHUB_SERVE_SOLE as u32, ServeMode::Sole),
        (flowhub_serve_mode::FLOWHUB_SERVE_SHARED as u32, ServeMode::Shared),
        (flowhub_serve_mode::FLOWHUB_SERVE_STANDBY as u32, ServeMode::Standby),
    ],
);

/// From FLOWHUB_CALLER_CANCELLED on, no reply can reach the caller.
#[repr(C)]
pub enum flowhub_caller_state {
    FLOWHUB_CALLER_WAITING = 0,
    /// The caller or this client has lost its connection. The reply is kept for its return.
    FLOWHUB_CALLER_AWAY = 1,
    FLOWHUB_CALLER_CANCELLED = 2,
    FLOWHUB_CALLER_GONE = 3,
    FLOWHUB_CALLER_TIMED_OUT = 4,
}

/// A call whose reply has not been taken yet.
pub struct flowhub_pending_call {
    inner: Pollable<Call>,
    /// An outcome that came to a wait for progress.
    outcome: Mutex<Option<Result<Body, Error>>>,
}

/// Receives the calls of one Operation.
pub struct flowhub_service {
    inner: Pollable<Service>,
}

/// A call that had not expired when it was taken. Its pointers last until it is freed.
#[repr(C)]
pub struct flowhub_request {
    pub operation: *const c_char,
    /// The identity that calls.
    pub caller: *const c_char,
    /// JSON, which is `null` if the caller sent bytes.
    pub params: *const c_char,
    /// For how long the caller was sure to go on waiting, when the request was taken.
    pub time_left_us: u64,
    /// The parameters if the caller sent bytes, and otherwise NULL.
    pub bytes: *const c_void,
    pub size: usize,
}

type Unanswered = ProcessBound<Mutex<Option<Request>>>;
type GivenRequest =
    Backed<flowhub_request, (Unanswered, Backing, Option<Vec<u8>>, Pollable<CallerWatch>)>;

/// # Safety
/// `operation` is null or a C string.
unsafe fn begin(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    params: impl Into<Body>,
    timeout_ms: i32,
) -> Outcome<Call> {
    // SAFETY: the caller's promise.
    let operation = unsafe { text(operation, "the operation") }?;
    let timeout = u64::try_from(timeout_ms).map(Duration::from_millis);
    let timeout =
        timeout.map_err(|_| Failure::invalid("a call needs a timeout, of up to 24 hours"))?;
    Ok(client_of(client)?.start_call(operation, params, timeout)?)
}

fn give_json(result: Body) -> Outcome<*mut c_char> {
    let Body::Json(value) = result else {
        let why = "the Operation ran, but its result is bytes; take it as a flowhub_body";
        return Err(Error::from(Refusal::new(RefusalCode::Failed, why)).into());
    };
    Ok(c_string(&value.to_string()).into_raw())
}

fn start(call: Call) -> Outcome<*mut flowhub_pending_call> {
    Ok(boxed(flowhub_pending_call { inner: Pollable::new(call), outcome: Mutex::default() }))
}

fn take_outcome(call: Option<&flowhub_pending_call>, timeout_ms: i32) -> Outcome<Body> {
    let flowhub_pending_call { inner, outcome } = required(call, "the call")?;
    let kept = outcome.lock().unwrap_or_else(PoisonError::into_inner).take();
    kept.map_or_else(|| inner.wait(timeout_ms, Call::result_async), |outcome| Ok(outcome?))
}

/// Calls an Operation with JSON `params`, or NULL for none. Its handler runs at most once, and never
/// starts after the timeout. Free the JSON `result` with `flowhub_string_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_call(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    params: *const c_char,
    timeout_ms: i32,
    result: Option<&mut MaybeUninit<*mut c_char>>,
) -> flowhub_status {
    produce(result, || {
        // SAFETY: each is null or a C string.
        let call = unsafe { begin(client, operation, body::json(params, "params")?, timeout_ms) }?;
        give_json(finish(call.result_async())?)
    })
}

/// As `flowhub_call`, where the parameters or the result may be bytes. NULL `params` are JSON's
/// null. Free the `result` with `flowhub_body_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_call_with(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    params: Option<&flowhub_body>,
    timeout_ms: i32,
    result: Option<&mut MaybeUninit<*mut flowhub_body>>,
) -> flowhub_status {
    produce(result, || {
        // SAFETY: each is null or valid.
        let call = unsafe { begin(client, operation, body::read(params, "params")?, timeout_ms) }?;
        finish(call.result_async()).map(body::give)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_string_free(string: *mut c_char) {
    // SAFETY: it came from `give_json`, and is freed once.
    release((!string.is_null()).then(|| unsafe { CString::from_raw(string) }));
}

/// As `flowhub_call`, without waiting for the reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_call_start(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    params: *const c_char,
    timeout_ms: i32,
    call: Option<&mut MaybeUninit<*mut flowhub_pending_call>>,
) -> flowhub_status {
    produce(call, || {
        // SAFETY: each is null or a C string.
        start(unsafe { begin(client, operation, body::json(params, "params")?, timeout_ms) }?)
    })
}

/// As `flowhub_call_with`, without waiting for the reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_call_start_with(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    params: Option<&flowhub_body>,
    timeout_ms: i32,
    call: Option<&mut MaybeUninit<*mut flowhub_pending_call>>,
) -> flowhub_status {
    produce(call, || {
        // SAFETY: each is null or valid.
        start(unsafe { begin(client, operation, body::read(params, "params")?, timeout_ms) }?)
    })
}

/// Takes the call's outcome, once. After FLOWHUB_TIMEOUT the call is still under way.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_result(
    call: Option<&flowhub_pending_call>,
    timeout_ms: i32,
    result: Option<&mut MaybeUninit<*mut c_char>>,
) -> flowhub_status {
    produce(result, || give_json(take_outcome(call, timeout_ms)?))
}

/// As `flowhub_pending_call_result`, where the result may be bytes. Free it with
/// `flowhub_body_free`.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_body(
    call: Option<&flowhub_pending_call>,
    timeout_ms: i32,
    result: Option<&mut MaybeUninit<*mut flowhub_body>>,
) -> flowhub_status {
    produce(result, || take_outcome(call, timeout_ms).map(body::give))
}

/// Takes the handler's next report as JSON, which you free with `flowhub_string_free`.
/// FLOWHUB_CLOSED says that there will be no more, and that the outcome can be taken.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_progress(
    call: Option<&flowhub_pending_call>,
    timeout_ms: i32,
    progress: Option<&mut MaybeUninit<*mut c_char>>,
) -> flowhub_status {
    produce(progress, || {
        let flowhub_pending_call { inner, outcome } = required(call, "the call")?;
        let end = match inner.wait(timeout_ms, |call| async { Ok(call.next_async().await) })? {
            Ok(CallUpdate::Progress(progress)) => return give_json(progress.into()),
            Ok(CallUpdate::Done(result)) => Ok(result),
            Err(error) => Err(error),
        };
        outcome.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(end);
        Err(Error::Closed.into())
    })
}

/// Tells the handler, which may finish all the same. Waits on the call return FLOWHUB_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_cancel(call: Option<&flowhub_pending_call>) {
    guard(|| required(call, "the call")?.inner.get().map(Call::cancel));
}

/// A descriptor to poll for `flowhub_pending_call_result` or `_progress`, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_fd(call: Option<&flowhub_pending_call>) -> i32 {
    guard_or(-1, || required(call, "the call")?.inner.descriptor())
}

/// A call that is freed before its reply is cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_pending_call_free(call: Option<Box<flowhub_pending_call>>) {
    release(call);
}

fn inner(service: Option<&flowhub_service>) -> Outcome<&Pollable<Service>> {
    Ok(&required(service, "the service")?.inner)
}

/// Serves an Operation. A name with no leading slash lies under the client's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_serve(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    service: Option<&mut MaybeUninit<*mut flowhub_service>>,
) -> flowhub_status {
    // SAFETY: the caller's promise.
    unsafe {
        flowhub_serve_as(client, operation, flowhub_serve_mode::FLOWHUB_SERVE_SOLE as u32, service)
    }
}

/// As `flowhub_serve`, for an Operation that has several servers. `mode` is a `flowhub_serve_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_serve_as(
    client: Option<&flowhub_client>,
    operation: *const c_char,
    mode: u32,
    service: Option<&mut MaybeUninit<*mut flowhub_service>>,
) -> flowhub_status {
    produce(service, || {
        let mode = SERVE_MODES.value(mode)?;
        // SAFETY: it is null or a C string.
        let operation = unsafe { text(operation, "the operation") }?;
        let service = finish(client_of(client)?.serve_as_async(operation, mode))?;
        Ok(boxed(flowhub_service { inner: Pollable::new(service) }))
    })
}

/// Takes the next request whose caller is still waiting.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_service_recv(
    service: Option<&flowhub_service>,
    timeout_ms: i32,
    request: Option<&mut MaybeUninit<*mut flowhub_request>>,
) -> flowhub_status {
    produce(request, || {
        let mut request = inner(service)?.wait(timeout_ms, Service::recv_async)?;
        let bytes = request.bytes.take().map(Vec::from);
        let mut backing = Backing::default();
        let view = flowhub_request {
            operation: backing.text(&request.operation),
            caller: backing.text(&request.caller),
            params: backing.text(&request.params.to_string()),
            time_left_us: request.time_left().as_micros() as u64,
            bytes: bytes.as_ref().map_or(std::ptr::null(), |bytes| bytes.as_ptr().cast()),
            size: bytes.as_ref().map_or(0, Vec::len),
        };
        let watch = Pollable::new(request.watch());
        Ok(GivenRequest::give(
            view,
            (ProcessBound::new(Mutex::new(Some(request))), backing, bytes, watch),
        ))
    })
}

/// A descriptor to poll for `flowhub_service_recv`, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_service_fd(service: Option<&flowhub_service>) -> i32 {
    guard_or(-1, || inner(service)?.descriptor())
}

/// Stops serving. Calls that are waiting return FLOWHUB_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_service_close(service: Option<&flowhub_service>) {
    guard(|| inner(service)?.get().map(Service::close));
}

/// Closes it too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_service_free(service: Option<Box<flowhub_service>>) {
    release(service);
}

/// # Safety
/// `request` is null, or came from `flowhub_service_recv` and has not been freed.
unsafe fn take_unanswered(request: *const flowhub_request) -> Outcome<Request> {
    // SAFETY: the caller's promise.
    let given = required(unsafe { request.cast::<GivenRequest>().as_ref() }, "the request")?;
    let request = given.hidden.0.get()?.lock().unwrap_or_else(PoisonError::into_inner).take();
    request.ok_or_else(answered_already)
}

fn answered_already() -> Failure {
    Failure::invalid("this request has been answered already")
}

/// For how much longer the caller waits: 0 once the call is known to have ended, or is answered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_time_left_us(request: *const flowhub_request) -> u64 {
    guard_or(0, || {
        // SAFETY: it is null, or came from `flowhub_service_recv` and has not been freed.
        let given = required(unsafe { request.cast::<GivenRequest>().as_ref() }, "the request")?;
        let request = given.hidden.0.get()?.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(request.as_ref().map_or(0, |request| request.time_left().as_micros() as u64))
    })
}

/// Waits until the call has ended or `timeout_ms` has passed, and says how its caller stands.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_caller_state(
    request: *const flowhub_request,
    timeout_ms: i32,
) -> flowhub_caller_state {
    use flowhub_caller_state::*;
    guard_or(FLOWHUB_CALLER_GONE, || {
        // SAFETY: it is null, or came from `flowhub_service_recv` and has not been freed.
        let watch =
            &required(unsafe { request.cast::<GivenRequest>().as_ref() }, "the request")?.hidden.3;
        _ = watch.wait(timeout_ms, |watch| async { Ok(watch.ended().await) });
        Ok(match watch.get()?.state() {
            CallerState::Waiting => FLOWHUB_CALLER_WAITING,
            CallerState::Away => FLOWHUB_CALLER_AWAY,
            CallerState::Cancelled => FLOWHUB_CALLER_CANCELLED,
            CallerState::TimedOut => FLOWHUB_CALLER_TIMED_OUT,
            _ => FLOWHUB_CALLER_GONE,
        })
    })
}

/// A descriptor to poll for the end of the call, with `flowhub_request_caller_state`, or -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_fd(request: *const flowhub_request) -> i32 {
    guard_or(-1, || {
        // SAFETY: it is null, or came from `flowhub_service_recv` and has not been freed.
        required(unsafe { request.cast::<GivenRequest>().as_ref() }, "the request")?
            .hidden
            .3
            .descriptor()
    })
}

/// Sends the caller up to 3 KiB of JSON, and never waits. If the call has ended, it fails as
/// `flowhub_request_reply` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_progress(
    request: *const flowhub_request,
    progress: *const c_char,
) -> flowhub_status {
    guard(|| {
        // SAFETY: each is null or valid.
        let (progress, given) = unsafe {
            (body::json(progress, "the progress")?, request.cast::<GivenRequest>().as_ref())
        };
        let request = required(given, "the request")?
            .hidden
            .0
            .get()?
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        Ok(request.as_ref().ok_or_else(answered_already)?.progress(progress)?)
    })
}

/// Answers with a JSON `result`, or NULL for none. The request must still be freed.
/// FLOWHUB_NO_REPLY says that the time is up, and FLOWHUB_TARGET_GONE that the call ended early.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_reply(
    request: *const flowhub_request,
    result: *const c_char,
) -> flowhub_status {
    guard(|| {
        // SAFETY: each is null or valid.
        let (result, request) =
            unsafe { (body::json(result, "the result")?, take_unanswered(request)?) };
        Ok(request.reply_with(result)?)
    })
}

/// As `flowhub_request_reply`, with `size` bytes as the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_reply_bytes(
    request: *const flowhub_request,
    result: *const c_void,
    size: usize,
) -> flowhub_status {
    guard(|| {
        // SAFETY: each is null or valid.
        let (result, request) =
            unsafe { (bytes(result, size, "the result")?, take_unanswered(request)?) };
        Ok(request.reply_with(result)?)
    })
}

/// Answers with an error, which the caller gets as FLOWHUB_OPERATION_FAILED with this text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_fail(
    request: *const flowhub_request,
    why: *const c_char,
) -> flowhub_status {
    guard(|| {
        required((!why.is_null()).then_some(()), "the reason")?;
        // SAFETY: the reason is a C string, and the request is null or valid.
        unsafe { take_unanswered(request)?.fail(CStr::from_ptr(why).to_string_lossy()) };
        Ok(())
    })
}

/// A request that is freed unanswered fails its call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_request_free(request: *mut flowhub_request) {
    // SAFETY: it is null, or came from `flowhub_service_recv` and is freed once.
    release(unsafe { GivenRequest::reclaim(request) });
}
