#define _GNU_SOURCE
#include "imports.h"

#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pool.h"

typedef struct library {
    uintptr_t base;
    const Elf64_Dyn *dynamic;
    uintptr_t sealed_start, sealed_end; /* the pages that the loader made read-only after filling them */
} library;

static int find_c10(struct dl_phdr_info *info, size_t size, void *result) {
    (void)size;
    const char *name = strrchr(info->dlpi_name, '/');
    if (!name || strcmp(name, "/libc10.so")) return 0;
    library *found = result;
    uintptr_t page_mask = -(uintptr_t)sysconf(_SC_PAGESIZE);
    found->base = info->dlpi_addr;
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        uintptr_t start = found->base + segment->p_vaddr;
        if (segment->p_type == PT_DYNAMIC) found->dynamic = (const Elf64_Dyn *)start;
        if (segment->p_type == PT_GNU_RELRO) {
            found->sealed_start = start & page_mask;
            found->sealed_end = (start + segment->p_memsz) & page_mask;
        }
    }
    return 1;
}

static uintptr_t dynamic_value(const library *from, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = from->dynamic; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* The loader has added the base already, unless the dynamic section is read-only. */
static const void *dynamic_table(const library *from, Elf64_Sxword tag) {
    uintptr_t address = dynamic_value(from, tag);
    return (const void *)(address < from->base ? address + from->base : address);
}

/* Counts the places where the library imports a function, and writes `replacement` to them unless it is NULL. */
static int rebind(const library *in, const char *name, void *replacement) {
    static const struct {
        Elf64_Sxword table, bytes;
    } kinds[] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    const Elf64_Sym *symbols = dynamic_table(in, DT_SYMTAB);
    const char *names = dynamic_table(in, DT_STRTAB);
    int places = 0;
    for (size_t kind = 0; kind < sizeof kinds / sizeof *kinds; kind++) {
        const Elf64_Rela *relocations = dynamic_table(in, kinds[kind].table);
        size_t count = dynamic_value(in, kinds[kind].bytes) / sizeof *relocations;
        for (size_t i = 0; i < count; i++) {
            if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name)) continue;
            void **place = (void **)(in->base + relocations[i].r_offset);
            if (replacement) __atomic_store_n(place, replacement, __ATOMIC_SEQ_CST);
            places++;
        }
    }
    return places;
}

static bool protect(const library *in, int protection) {
    return mprotect((void *)in->sealed_start, in->sealed_end - in->sealed_start, protection) == 0;
}

const char *put_pool_under_torch(int period_ms) {
    library c10 = {0};
    dl_iterate_phdr(find_c10, &c10);
    if (!c10.dynamic || !rebind(&c10, "posix_memalign", NULL) || !rebind(&c10, "free", NULL))
        return "this build of torch has an allocator of its own";
    if (!pool_open(period_ms)) return "the address space has no room for the pool";
    if (!protect(&c10, PROT_READ | PROT_WRITE)) return "the system forbids changing torch's imports";
    rebind(&c10, "free", (void *)pool_free); /* first, since another thread may be allocating */
    rebind(&c10, "posix_memalign", (void *)pool_memalign);
    protect(&c10, PROT_READ);
    return NULL;
}
