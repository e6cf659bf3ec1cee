# Calls that take a path. Those that name SPI or GPIO, in /dev or /sys, are sent into the board's own
# folder, so the command can neither see nor touch the machine's real devices.

cdef enum:
    SPIDEV_MAJOR = 153
    GPIOCHIP_MAJOR = 254


cdef struct Libc:
    int (*openat)(int, const char*, int, int) noexcept nogil
    void* (*fopen)(const char*, const char*) noexcept nogil
    void* (*opendir)(const char*) noexcept nogil
    int (*faccessat)(int, const char*, int, int) noexcept nogil
    char* (*realpath)(const char*, char*) noexcept nogil
    ssize_t (*read)(int, void*, size_t) noexcept nogil
    ssize_t (*write)(int, const void*, size_t) noexcept nogil
    int (*ioctl)(int, unsigned long, void*) noexcept nogil
    int (*close)(int) noexcept nogil
    int (*clock_gettime)(int, timespec*) noexcept nogil
    int (*clock_nanosleep)(int, int, const timespec*, timespec*) noexcept nogil
    int (*select)(int, void*, void*, void*, timeval*) noexcept nogil
    int (*poll)(pollfd*, unsigned long, int) noexcept nogil
    int (*sem_clockwait)(void*, int, const timespec*) noexcept nogil
    int (*cond_timedwait)(void*, void*, const timespec*) noexcept nogil


cdef Libc real
cdef int64_t started
cdef char root[PATH_MAX]
cdef bint virtual_time


cdef inline void look_up(void* function, const char* name) noexcept nogil:
    # On x86-64, an older glibc's dlsym gives the condition variables from before this version.
    cdef void* found = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2") if begins(name, "pthread_cond") else NULL
    (<void**>function)[0] = found if found else dlsym(RTLD_NEXT, name)


cdef Libc* libc() noexcept nogil:
    """The functions that were replaced. The first call also notes where the board is."""
    global virtual_time
    if not load_acquire(&started, ACQUIRE):
        look_up(&real.openat, "openat")
        look_up(&real.fopen, "fopen")
        look_up(&real.opendir, "opendir")
        look_up(&real.faccessat, "faccessat")
        look_up(&real.realpath, "realpath")
        look_up(&real.read, "read")
        look_up(&real.write, "write")
        look_up(&real.ioctl, "ioctl")
        look_up(&real.close, "close")
        look_up(&real.clock_gettime, "clock_gettime")
        look_up(&real.clock_nanosleep, "clock_nanosleep")
        look_up(&real.select, "select")
        look_up(&real.poll, "poll")
        look_up(&real.sem_clockwait, "sem_clockwait")
        look_up(&real.cond_timedwait, "pthread_cond_timedwait")
        virtual_time = getenv("POLARPULSE_VIRTUAL_TIME") != NULL
        if getenv("POLARPULSE_BOARD"):
            strncpy(root, getenv("POLARPULSE_BOARD"), PATH_MAX - 1)
        store_release(&started, 1, RELEASE)
    return &real


cdef inline bint begins(const char* path, const char* prefix) noexcept nogil:
    return strncmp(path, prefix, strlen(prefix)) == 0


cdef bint is_simulated(const char* path) noexcept nogil:
    libc()
    return path != NULL and root[0] != 0 and (
        begins(path, "/dev/spidev")
        or begins(path, "/dev/gpiochip")
        or begins(path, "/sys/module/spidev")
        or begins(path, "/sys/bus/gpio")
        or begins(path, "/sys/dev/char/254:")
    )


cdef const char* inside_root(const char* path, char* buffer) noexcept nogil:
    if snprintf(buffer, PATH_MAX, "%s%s", root, path) >= PATH_MAX:
        buffer[0] = 0
    return buffer


cdef const char* redirect(const char* path, char* buffer) noexcept nogil:
    return inside_root(path, buffer) if is_simulated(path) else path


cdef int device_major(const char* path, unsigned int* minor) noexcept nogil:
    """The major number of a simulated device, or 0 for any other path."""
    minor[0] = 0
    if not is_simulated(path):
        return 0
    if begins(path, "/dev/spidev"):
        return SPIDEV_MAJOR
    return GPIOCHIP_MAJOR if sscanf(path, "/dev/gpiochip%u", minor) == 1 else 0


cdef public int wrap_openat(int folder, const char* path, int flags, int mode) noexcept nogil:
    cdef char buffer[PATH_MAX]
    cdef unsigned int minor
    cdef int major = device_major(path, &minor)
    cdef int fd = libc().openat(folder, redirect(path, buffer), flags & ~O_CREAT if major else flags, mode)
    return fd if fd < 0 else adopt(fd, major, minor)


cdef public int wrap_open(const char* path, int flags, int mode) noexcept nogil:
    return wrap_openat(AT_FDCWD, path, flags, mode)


cdef public void* wrap_fopen(const char* path, const char* mode) noexcept nogil:
    cdef char buffer[PATH_MAX]
    return libc().fopen(redirect(path, buffer), mode)


cdef public void* wrap_opendir(const char* path) noexcept nogil:
    cdef char buffer[PATH_MAX]
    libc()
    # The board's dev folder also links to everything else in the real one.
    if root[0] and (strcmp(path, "/dev") == 0 or strcmp(path, "/dev/") == 0):
        return real.opendir(inside_root(path, buffer))
    return real.opendir(redirect(path, buffer))


cdef public int wrap_fstatat(int folder, const char* path, struct_stat* status, int flags) noexcept nogil:
    cdef char buffer[PATH_MAX]
    cdef unsigned int minor
    cdef int major = device_major(path, &minor)
    # Before glibc 2.33 there is no function of this name to pass the call on to.
    cdef int result = syscall(SYS_newfstatat, folder, redirect(path, buffer), status, flags)
    if major and result == 0:
        status.st_mode = S_IFCHR | status.st_mode & 0o777
        status.st_rdev = makedev(major, minor)
    return result


cdef public int wrap_stat(const char* path, struct_stat* status) noexcept nogil:
    return wrap_fstatat(AT_FDCWD, path, status, 0)


cdef public int wrap_lstat(const char* path, struct_stat* status) noexcept nogil:
    return wrap_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW)


cdef public int wrap_xstat(int version, const char* path, struct_stat* status) noexcept nogil:
    return wrap_stat(path, status)


cdef public int wrap_lxstat(int version, const char* path, struct_stat* status) noexcept nogil:
    return wrap_lstat(path, status)


cdef public int wrap_statx(
    int folder, const char* path, int flags, unsigned int mask, struct_statx* status
) noexcept nogil:
    cdef char buffer[PATH_MAX]
    cdef unsigned int minor
    cdef int major = device_major(path, &minor)
    cdef int result = syscall(SYS_statx, folder, redirect(path, buffer), flags, mask, status)
    if major and result == 0:
        status.stx_mode = S_IFCHR | status.stx_mode & 0o777
        status.stx_rdev_major = major
        status.stx_rdev_minor = minor
    return result


cdef public int wrap_faccessat(int folder, const char* path, int mode, int flags) noexcept nogil:
    cdef char buffer[PATH_MAX]
    return libc().faccessat(folder, redirect(path, buffer), mode, flags)


cdef public int wrap_access(const char* path, int mode) noexcept nogil:
    return wrap_faccessat(AT_FDCWD, path, mode, 0)


cdef public char* wrap_realpath(const char* path, char* resolved) noexcept nogil:
    cdef char buffer[PATH_MAX]
    cdef char found[PATH_MAX]
    if not libc().realpath(redirect(path, buffer), found):
        return NULL
    cdef const char* visible = found + (strlen(root) if is_simulated(path) and begins(found, root) else 0)
    return strcpy(resolved, visible) if resolved else strdup(visible)
