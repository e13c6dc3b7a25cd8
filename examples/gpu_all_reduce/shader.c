/* Runs aiotbrdma_all_reduce.comp on Vulkan's first device. The driver gives the memory. */
#include <stdlib.h>
#include <vulkan/vulkan.h>

#include "rank.h"
#include "shader.h" /* `code`, from glslangValidator */

#define TRY(call) \
    if ((call) != VK_SUCCESS) \
    return false
#define INFO(type, name, ...) &(type){VK_STRUCTURE_TYPE_##name, __VA_ARGS__}

enum { MAILBOXES, DATA, PROGRESS, BINDINGS };

struct progress {
    unsigned posted, done, has_failed;
};

struct rank {
    struct {
        unsigned number, ranks, count, stride;
    } call;
    VkPhysicalDevice gpu;
    VkDevice device;
    uint32_t family;
    VkQueue queue;
    VkDescriptorBufferInfo buffers[BINDINGS];
    void *memories[BINDINGS];
    VkDescriptorSet set;
    VkPipelineLayout layout;
    VkPipeline pipeline;
    VkCommandBuffer commands;
};

static bool open_device(struct rank *rank)
{
    VkInstance instance;
    VkQueueFamilyProperties families[8];
    uint32_t count = 1;
    TRY(vkCreateInstance(INFO(VkInstanceCreateInfo, INSTANCE_CREATE_INFO, .flags = 0), NULL,
                         &instance));
    if (vkEnumeratePhysicalDevices(instance, &count, &rank->gpu) < 0 || !count)
        return false;
    count = 8;
    vkGetPhysicalDeviceQueueFamilyProperties(rank->gpu, &count, families);
    while (rank->family + 1 < count && !(families[rank->family].queueFlags & VK_QUEUE_COMPUTE_BIT))
        rank->family++;
    VkDeviceQueueCreateInfo *queue =
        INFO(VkDeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = rank->family,
             .queueCount = 1, .pQueuePriorities = &(float){1});
    TRY(vkCreateDevice(rank->gpu,
                       INFO(VkDeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
                            .pQueueCreateInfos = queue,
                            .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.shaderInt64 = true}),
                       NULL, &rank->device));
    vkGetDeviceQueue(rank->device, rank->family, 0, &rank->queue);
    return true;
}

/* The engine polls a mailbox, so its memory must be cached. */
static bool make_buffer(struct rank *rank, int binding, size_t nbytes)
{
    const VkMemoryPropertyFlags wanted = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                         VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
                                         VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    VkBuffer buffer;
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties offers;
    VkDeviceMemory memory;
    TRY(vkCreateBuffer(rank->device,
                       INFO(VkBufferCreateInfo, BUFFER_CREATE_INFO, .size = nbytes,
                            .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT),
                       NULL, &buffer));
    vkGetBufferMemoryRequirements(rank->device, buffer, &needs);
    vkGetPhysicalDeviceMemoryProperties(rank->gpu, &offers);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) ||
           (wanted & ~offers.memoryTypes[type].propertyFlags))
        if (++type == offers.memoryTypeCount)
            return false;
    TRY(vkAllocateMemory(rank->device,
                         INFO(VkMemoryAllocateInfo, MEMORY_ALLOCATE_INFO,
                              .allocationSize = needs.size, .memoryTypeIndex = type),
                         NULL, &memory));
    TRY(vkBindBufferMemory(rank->device, buffer, memory, 0));
    TRY(vkMapMemory(rank->device, memory, 0, nbytes, 0, &rank->memories[binding]));
    rank->buffers[binding] = (VkDescriptorBufferInfo){buffer, 0, nbytes};
    return true;
}

static bool bind_buffers(struct rank *rank)
{
    const VkDescriptorType type = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    VkDescriptorSetLayoutBinding bindings[BINDINGS];
    VkDescriptorSetLayout layout;
    VkDescriptorPool pool;
    for (uint32_t at = 0; at < BINDINGS; at++)
        bindings[at] =
            (VkDescriptorSetLayoutBinding){at, type, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    TRY(vkCreateDescriptorSetLayout(rank->device,
                                    INFO(VkDescriptorSetLayoutCreateInfo,
                                         DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                         .bindingCount = BINDINGS, .pBindings = bindings),
                                    NULL, &layout));
    TRY(vkCreateDescriptorPool(rank->device,
                               INFO(VkDescriptorPoolCreateInfo, DESCRIPTOR_POOL_CREATE_INFO,
                                    .maxSets = 1, .poolSizeCount = 1,
                                    .pPoolSizes = &(VkDescriptorPoolSize){type, BINDINGS}),
                               NULL, &pool));
    TRY(vkAllocateDescriptorSets(rank->device,
                                 INFO(VkDescriptorSetAllocateInfo, DESCRIPTOR_SET_ALLOCATE_INFO,
                                      .descriptorPool = pool, .descriptorSetCount = 1,
                                      .pSetLayouts = &layout),
                                 &rank->set));
    for (uint32_t at = 0; at < BINDINGS; at++)
        vkUpdateDescriptorSets(rank->device, 1,
                               INFO(VkWriteDescriptorSet, WRITE_DESCRIPTOR_SET, .dstSet = rank->set,
                                    .dstBinding = at, .descriptorCount = 1, .descriptorType = type,
                                    .pBufferInfo = &rank->buffers[at]),
                               0, NULL);
    VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof rank->call};
    TRY(vkCreatePipelineLayout(rank->device,
                               INFO(VkPipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO,
                                    .setLayoutCount = 1, .pSetLayouts = &layout,
                                    .pushConstantRangeCount = 1, .pPushConstantRanges = &constants),
                               NULL, &rank->layout));
    return true;
}

static bool make_pipeline(struct rank *rank)
{
    VkPipelineShaderStageCreateInfo *stage =
        INFO(VkPipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO,
             .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main");
    TRY(vkCreateShaderModule(rank->device,
                             INFO(VkShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO,
                                  .codeSize = sizeof code, .pCode = code),
                             NULL, &stage->module));
    TRY(vkCreateComputePipelines(rank->device, VK_NULL_HANDLE, 1,
                                 INFO(VkComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO,
                                      .stage = *stage, .layout = rank->layout),
                                 NULL, &rank->pipeline));
    return true;
}

static bool record_dispatch(struct rank *rank)
{
    VkCommandPool pool;
    TRY(vkCreateCommandPool(
        rank->device,
        INFO(VkCommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = rank->family),
        NULL, &pool));
    TRY(vkAllocateCommandBuffers(rank->device,
                                 INFO(VkCommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
                                      .commandPool = pool, .commandBufferCount = 1),
                                 &rank->commands));
    VkCommandBuffer commands = rank->commands;
    TRY(vkBeginCommandBuffer(
        commands, INFO(VkCommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO, .flags = 0)));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, rank->pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, rank->layout, 0, 1,
                            &rank->set, 0, NULL);
    vkCmdPushConstants(commands, rank->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof rank->call,
                       &rank->call);
    vkCmdDispatch(commands, 1, 1, 1);
    vkCmdPipelineBarrier(
        commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
        INFO(VkMemoryBarrier, MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
             .dstAccessMask = VK_ACCESS_HOST_READ_BIT),
        0, NULL, 0, NULL);
    TRY(vkEndCommandBuffer(commands));
    return true;
}

struct rank *rank_open(unsigned number, unsigned ranks, unsigned stride, unsigned count,
                       void **mailboxes, float **data)
{
    struct rank *rank = malloc(sizeof *rank);
    *rank = (struct rank){.call = {number, ranks, count, stride}};
    if (!open_device(rank) || !make_buffer(rank, MAILBOXES, (size_t)(ranks - 1) * stride) ||
        !make_buffer(rank, DATA, count * sizeof(float)) ||
        !make_buffer(rank, PROGRESS, sizeof(struct progress)) || !bind_buffers(rank) ||
        !make_pipeline(rank) || !record_dispatch(rank))
        return NULL;
    *mailboxes = rank->memories[MAILBOXES];
    *data = rank->memories[DATA];
    return rank;
}

bool rank_all_reduce(struct rank *rank)
{
    struct progress *progress = rank->memories[PROGRESS];
    *progress = (struct progress){0};
    while (progress->done < rank->call.count && !progress->has_failed) {
        TRY(vkQueueSubmit(rank->queue, 1,
                          INFO(VkSubmitInfo, SUBMIT_INFO, .commandBufferCount = 1,
                               .pCommandBuffers = &rank->commands),
                          VK_NULL_HANDLE));
        TRY(vkQueueWaitIdle(rank->queue));
    }
    return !progress->has_failed;
}
