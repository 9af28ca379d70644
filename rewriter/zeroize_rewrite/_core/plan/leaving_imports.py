"""The imports before which the stack is wiped, with how many arguments each takes. None takes a floating-point one.

tests/patches/wiping/test_leaving.py compares this with `run`'s list.
"""

from zeroize_patches.specs import WaitTest

_WAITS = {
    0: "pause getchar getchar_unlocked",
    1: """sleep usleep sigsuspend sigpause __xpg_sigpause wait system pclose sem_wait pthread_barrier_wait getpass
        __uflow __underflow gethostbyname _ZNSt6thread4joinEv""",
    2: """eventfd_read nanosleep thrd_sleep sigwait sigwaitinfo sem_timedwait pthread_join thrd_join cnd_wait flock
        pthread_cond_wait _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE""",
    3: """read readv write writev poll accept connect recvmsg sendmsg sigtimedwait waitpid wait3 pthread_timedjoin_np
        cnd_timedwait semop aio_suspend pthread_cond_timedwait sem_clockwait fgets fgets_unlocked getline lockf
        lockf64""",
    4: """epoll_wait __poll_chk ppoll accept4 __read_chk recv send sendmmsg clock_nanosleep waitid wait4 mq_receive
        msgsnd semtimedop pthread_cond_clockwait pthread_clockjoin_np __fgets_chk __fgets_unlocked_chk getdelim
        __getdelim fread fread_unlocked getaddrinfo""",
    5: """epoll_pwait epoll_pwait2 __ppoll_chk select recvmmsg __recv_chk msgrcv mq_timedreceive __fread_chk
        __fread_unlocked_chk""",
    6: """pselect recvfrom __recvfrom_chk sendto syscall scanf fscanf __isoc99_scanf __isoc99_fscanf __isoc23_scanf
        __isoc23_fscanf getnameinfo""",
}
# The frames above these stay: an unwinder or a handler is yet to read them, or the context may be resumed.
_DEPARTURES = {
    0: "__cxa_rethrow",
    1: "pthread_exit thrd_exit exit quick_exit _exit _Exit setcontext _Unwind_RaiseException",
    2: "swapcontext",
    3: "__cxa_throw",
}
# These seldom wait, and their arguments show when.
_TESTED: dict[tuple[WaitTest, int], str] = {
    ("empty", 1): "getc _IO_getc fgetc getc_unlocked fgetc_unlocked",
    ("command waits", 3): "fcntl fcntl64",
    ("mutex", 1): "pthread_mutex_lock mtx_lock",
    ("mutex", 2): "pthread_mutex_timedlock mtx_timedlock",
    ("mutex", 3): "pthread_mutex_clocklock",
    ("writer", 1): "pthread_rwlock_rdlock",
    ("writer", 2): "pthread_rwlock_timedrdlock",
    ("writer", 3): "pthread_rwlock_clockrdlock",
    ("holder", 1): "pthread_rwlock_wrlock",
    ("holder", 2): "pthread_rwlock_timedwrlock",
    ("holder", 3): "pthread_rwlock_clockwrlock",
}
WAIT_TESTS = {name: test for (test, _), names in _TESTED.items() for name in names.split()}
# None of these waits on a socket that `run` knows to be nonblocking.
_ON_SOCKETS = """accept accept4 connect read readv __read_chk recv recvfrom recvmsg recvmmsg __recv_chk __recvfrom_chk
    write writev send sendto sendmsg sendmmsg"""
TESTS_UNDER_RUN: dict[str, WaitTest] = WAIT_TESTS | dict.fromkeys(_ON_SOCKETS.split(), "blocking")
UNDER_MUSL: dict[WaitTest | None, WaitTest] = {"mutex": "musl mutex", "holder": "musl holder"}
# A function that calls one of the others is likely to be there in order to wait.
SELDOM_WAITS = frozenset(("write", "writev", "send", "sendto", "sendmsg", "sendmmsg", "syscall"))
WAITS = frozenset(name for names in _WAITS.values() for name in names.split())
LONGJMPS = frozenset(("longjmp", "_longjmp", "siglongjmp", "__longjmp_chk"))
LEAVING = {name: count for table in (_WAITS, _DEPARTURES) for count, names in table.items() for name in names.split()}
LEAVING |= {name: count for (_, count), names in _TESTED.items() for name in names.split()}
LEAVING |= dict.fromkeys(LONGJMPS, 2)
