// Every function that the module stands in front of. Both C and assembly read these lists.
#pragma once
// clang-format off

// X(name, how many arguments it has, hook). A stub runs the hook, and then jumps to the real function, which so sees
// the program's own return address and stack arguments.
#define WAITS(X) \
    X(epoll_wait, 4, before_timed_wait) X(epoll_pwait, 5, before_timed_wait) \
    X(poll, 3, before_poll) X(__poll_chk, 4, before_poll) X(ppoll, 4, before_wait) X(__ppoll_chk, 5, before_wait) \
    X(select, 5, before_wait) X(pselect, 6, before_wait) \
    X(accept, 3, before_accept) X(accept4, 4, before_accept4) X(eventfd_read, 2, before_wait) \
    X(sleep, 1, before_wait) X(usleep, 1, before_wait) X(nanosleep, 2, before_wait) \
    X(clock_nanosleep, 4, before_wait) X(thrd_sleep, 2, before_wait) X(pause, 0, before_wait) \
    X(sigwait, 2, before_wait) X(sigwaitinfo, 2, before_wait) X(sigtimedwait, 3, before_wait) \
    X(sigsuspend, 1, before_wait) X(sigpause, 1, before_wait) X(__xpg_sigpause, 1, before_wait) \
    X(wait, 1, before_wait) X(waitpid, 3, before_wait) X(waitid, 4, before_wait) X(wait3, 3, before_wait) \
    X(wait4, 4, before_wait) X(system, 1, before_system) X(pclose, 1, before_wait) \
    X(sem_wait, 1, before_wait) X(sem_timedwait, 2, before_wait) X(pthread_barrier_wait, 1, before_wait) \
    X(pthread_join, 2, before_wait) X(pthread_timedjoin_np, 3, before_wait) X(thrd_join, 2, before_wait) \
    X(pthread_mutex_timedlock, 2, before_lock) X(mtx_timedlock, 2, before_lock) \
    X(cnd_wait, 2, before_wait) X(cnd_timedwait, 3, before_wait) \
    X(msgrcv, 5, before_wait) X(mq_receive, 4, before_wait) X(mq_timedreceive, 5, before_wait) \
    X(semop, 3, before_wait) X(semtimedop, 4, before_wait) X(flock, 2, before_wait) X(aio_suspend, 3, before_wait) \
    X(scanf, 6, before_scanf) X(fscanf, 6, before_fscanf) X(__isoc99_scanf, 6, before_scanf) \
    X(__isoc99_fscanf, 6, before_fscanf) X(__uflow, 1, before_wait) X(__underflow, 1, before_wait) \
    X(getpass, 1, before_wait)

#define CHANGES(X) \
    X(longjmp, 2, before_longjmp) X(_longjmp, 2, before_longjmp) X(siglongjmp, 2, before_longjmp) \
    X(__longjmp_chk, 2, before_longjmp) \
    X(makecontext, 6, before_makecontext) X(setcontext, 1, before_setcontext) X(swapcontext, 2, before_swapcontext) \
    X(__libc_start_main, 6, before_start_main) X(syscall, 6, before_syscall) X(mlockall, 1, before_mlockall) \
    X(setrlimit, 2, before_setrlimit) X(setrlimit64, 2, before_setrlimit) \
    X(prlimit, 4, before_prlimit) X(prlimit64, 4, before_prlimit) \
    X(dlopen, 2, before_dlopen) X(dlmopen, 3, before_dlmopen) X(dlclose, 1, before_dlclose) \
    X(pthread_cancel, 1, before_cancel) \
    X(setuid, 1, before_set_id) X(seteuid, 1, before_set_id) X(setreuid, 2, before_set_id) \
    X(setresuid, 3, before_set_id) X(setgid, 1, before_set_id) X(setegid, 1, before_set_id) \
    X(setregid, 2, before_set_id) X(setresgid, 3, before_set_id) X(setgroups, 2, before_set_id) \
    X(initgroups, 2, before_set_id) \
    X(socket, 3, before_socket) X(fcntl, 3, before_fcntl) X(fcntl64, 3, before_fcntl) X(ioctl, 3, before_ioctl) \
    X(close, 1, before_close) X(fdopen, 2, before_close) X(dup2, 2, before_dup2) X(dup3, 3, before_dup2) \
    X(fork, 0, before_fork) X(sendmsg, 3, before_sendmsg)

// These are exported under versions. The first two take the condition variable of glibc before 2.3.2.
#define OLD_WAITS(X) X(old_pthread_cond_wait, 2, before_wait) X(old_pthread_cond_timedwait, 3, before_wait)
#define VERSIONED(X) \
    X(pthread_cond_wait, 2, before_wait) X(pthread_cond_timedwait, 3, before_wait) \
    X(pthread_cond_clockwait, 4, before_wait) X(sem_clockwait, 3, before_wait) \
    X(pthread_clockjoin_np, 4, before_wait) X(epoll_pwait2, 5, before_wait) \
    X(pthread_mutex_clocklock, 3, before_lock) X(close_range, 3, before_close_range) X(closefrom, 1, before_close_range)

// These run no hook for a socket that is known to be nonblocking.
#define TRANSFERS(X) \
    X(connect, 3, before_wait) X(read, 3, before_wait) X(__read_chk, 4, before_wait) X(readv, 3, before_wait) \
    X(recv, 4, before_transfer) X(recvfrom, 6, before_transfer) X(recvmmsg, 5, before_transfer) \
    X(__recv_chk, 5, before_checked_receive) X(__recvfrom_chk, 6, before_checked_receive) \
    X(recvmsg, 3, before_message) \
    X(write, 3, before_wait) X(writev, 3, before_wait) X(send, 4, before_transfer) X(sendto, 6, before_transfer) \
    X(sendfile, 4, before_wait) X(sendfile64, 4, before_wait)

// X(name, how many arguments it has, its kind). These run none for a lock that is free.
#define LOCKS(X) \
    X(pthread_mutex_lock, 1, mutex) X(mtx_lock, 1, mutex) \
    X(pthread_rwlock_rdlock, 1, to_read) X(pthread_rwlock_timedrdlock, 2, to_read) \
    X(pthread_rwlock_wrlock, 1, to_write) X(pthread_rwlock_timedwrlock, 2, to_write)

// X(name, how many arguments it has, where its stream is). These wait only when the stream's buffer is empty.
#define STREAM_READS(X) \
    X(getchar, 0, stdin) X(getchar_unlocked, 0, stdin) \
    X(getc, 1, rdi) X(_IO_getc, 1, rdi) X(fgetc, 1, rdi) X(getc_unlocked, 1, rdi) X(fgetc_unlocked, 1, rdi) \
    X(fgets, 3, rdx) X(fgets_unlocked, 3, rdx) X(__fgets_chk, 4, rcx) X(__fgets_unlocked_chk, 4, rcx) \
    X(getline, 3, rdx) X(getdelim, 4, rcx) X(__getdelim, 4, rcx) \
    X(fread, 4, rcx) X(fread_unlocked, 4, rcx) X(__fread_chk, 5, r8) X(__fread_unlocked_chk, 5, r8)

// X(name, how many arguments it has). These save a place that the program may come back to.
#define SAVES(X) X(setjmp, 1) X(_setjmp, 1) X(sigsetjmp, 2) X(__sigsetjmp, 2) X(getcontext, 1)

// X(name). The rest are functions of their own, which call the real one.
#define SIGNAL_SETTERS(X) X(signal) X(__sysv_signal) X(sysv_signal) X(bsd_signal) X(ssignal) X(sigset)
#define WRAPPERS(X) \
    X(sigaction) X(__sigaction) SIGNAL_SETTERS(X) X(pthread_create) X(thrd_create) \
    X(mmap) X(mmap64) X(munmap) X(mremap) X(mprotect) X(pkey_mprotect) X(madvise) \
    X(free) X(realloc) X(reallocarray)
// jemalloc and tcmalloc trust the size that these are told, and our realloc can change a block's.
#define SIZED_FREES(X) X(free_sized) X(free_aligned_sized) X(sdallocx) X(tc_free_sized)
#define DELETES(X) \
    X(_ZdlPv) X(_ZdlPvSt11align_val_t) X(_ZdlPvRKSt9nothrow_t) X(_ZdlPvSt11align_val_tRKSt9nothrow_t) \
    X(_ZdaPv) X(_ZdaPvSt11align_val_t) X(_ZdaPvRKSt9nothrow_t) X(_ZdaPvSt11align_val_tRKSt9nothrow_t) \
    X(_ZdlPvm) X(_ZdlPvmSt11align_val_t) X(_ZdaPvm) X(_ZdaPvmSt11align_val_t)

// In this order stubs.S numbers its stubs.
#define HOOKED(X) WAITS(X) CHANGES(X) OLD_WAITS(X) VERSIONED(X) TRANSFERS(X)
#define EXPORTS(X) HOOKED(X) LOCKS(X) STREAM_READS(X) SAVES(X) WRAPPERS(X) SIZED_FREES(X) DELETES(X)

// Not exported, only looked up. They may be missing, and an import would find the program's own or its PLT entry.
#define LOOKED_UP(X) \
    X(malloc) X(malloc_usable_size) X(gnu_get_libc_version) X(_dl_find_object) X(_dl_get_tls_static_info) \
    X(__register_atfork) X(sbrk)
