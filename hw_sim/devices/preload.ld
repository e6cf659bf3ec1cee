/* The C library's functions that the preloaded library replaces, under every name they go by.
   On x86-64 and aarch64 Linux a variadic integer is passed like any other, so `open` and `ioctl`
   need no variadic wrapper, and the large-file names are plain aliases. */

open = wrap_open;          open64 = wrap_open;
__open_2 = wrap_open;      __open64_2 = wrap_open;
openat = wrap_openat;      openat64 = wrap_openat;
fopen = wrap_fopen;        fopen64 = wrap_fopen;
opendir = wrap_opendir;
stat = wrap_stat;          stat64 = wrap_stat;
lstat = wrap_lstat;        lstat64 = wrap_lstat;
__xstat = wrap_xstat;      __xstat64 = wrap_xstat;
__lxstat = wrap_lxstat;    __lxstat64 = wrap_lxstat;
fstatat = wrap_fstatat;    fstatat64 = wrap_fstatat;
statx = wrap_statx;
access = wrap_access;      faccessat = wrap_faccessat;
realpath = wrap_realpath;  __realpath_chk = wrap_realpath;
read = wrap_read;
write = wrap_write;
ioctl = wrap_ioctl;
close = wrap_close;
clock_gettime = wrap_clock_gettime;
clock_nanosleep = wrap_clock_nanosleep;
select = wrap_select;      poll = wrap_poll;
sem_clockwait = wrap_sem_clockwait;
pthread_cond_timedwait = wrap_cond_timedwait;

VERSION {
    {
        global:
            open; open64; __open_2; __open64_2; openat; openat64; fopen; fopen64; opendir;
            stat; stat64; lstat; lstat64; __xstat; __xstat64; __lxstat; __lxstat64;
            fstatat; fstatat64; statx; access; faccessat; realpath; __realpath_chk;
            read; write; ioctl; close;
            clock_gettime; clock_nanosleep; select; poll; sem_clockwait; pthread_cond_timedwait;
        local: *;
    };
}
